"""Separable filters over the first two axes of an array."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def gaussian(sigma: float, radius: int) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return taps / taps.sum()


def filtered(x: np.ndarray, taps: np.ndarray, same_size: bool = False) -> np.ndarray:
    """Only where the whole window fits; or for the `same_size`, with the array mirrored about its edges."""
    if same_size:
        x = np.pad(x, [(len(taps) // 2,) * 2] * 2 + [(0, 0)] * (x.ndim - 2), "symmetric")
    for axis in (0, 1):
        x = np.einsum("...k,k", sliding_window_view(x, len(taps), axis), taps.astype(x.dtype))
    return x
