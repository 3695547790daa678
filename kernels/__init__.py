"""Triton kernels and their launchers: tensors in, tensors out. They need Triton.

Launchers trust their arguments; `pixie_fast.ops` checks them. A backward launcher takes `needs`, one flag for each
differentiable input, and returns None where the flag is off.
"""
