"""Fewer page faults on a CPU, where they can take longer than the arithmetic."""

import ctypes
import functools
import mmap
import sys

import torch
from torch import Tensor

from ..core.layout import new_map
from .layers import is_on_cpu

MADV_HUGEPAGE = 14  # from Linux's mman-common.h
LARGEST_ON_HEAP = 32 << 20  # glibc maps a larger block afresh


@functools.cache
def hold_heap() -> Tensor:
    """Lets each tile reuse the last one's pages.

    glibc returns the free top of its heap to the system. The first block, once freed, makes it put blocks of that size
    on the heap; the last, which is kept but never touched, stops it from returning the 250 MB below.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    return [torch.empty(30 << 20, dtype=torch.uint8, device="cpu") for _ in range(9)][-1]


def new_whole_map(like: Tensor, *shape: int) -> Tensor:
    """`new_map`, in huge pages where Linux gives them only on request."""
    x = new_map(like, *shape)
    if sys.platform == "linux" and is_on_cpu(x) and x.nbytes > LARGEST_ON_HEAP:
        start = x.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(x.nbytes), MADV_HUGEPAGE)
    return x
