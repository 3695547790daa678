"""What the backward sweeps of a DPPB's two steps share.

As in forward, a program takes the same row of every patch down one strip, here through the whole batch. Of the field's
gradient, it stores only that of the terms.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import PATCH
from .common.activations import rms_normalise
from .common.launch import block, cdiv, launch, precision, settings, splits
from .common.packed import multiply, multiply_add, narrow
from .common.tiles import side_by_side, widen
from .dppb import EPS
from .field import field, open_row
from .field_backward import store_field_grad, terms_of_row


@triton.jit
def open_batch_row(
    knots: tl.tensor, strip: tl.tuple, token_row: tl.tensor, line: tl.tensor, TOKENS: tl.constexpr, PATCH: tl.constexpr
) -> tl.tuple:
    """`open_row` and `terms_of_row`, where `token_row` counts through the whole batch."""
    at, row = open_row(knots, strip, token_row // strip[4], token_row % strip[4] * PATCH + line, PATCH)
    return at, row, terms_of_row(strip, token_row * PATCH + line, TOKENS, PATCH)


@triton.jit
def modulate_backward(
    d_u: tl.tensor,
    values: tl.tensor,
    d_terms: tl.tensor,
    opened: tl.tuple,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """From the gradient of `modulate(values)`, stores its field's, and returns that of `values` as two factors."""
    _, row, terms = opened
    BLOCK_C: tl.constexpr = d_u.shape[1]
    channel = tl.arange(0, BLOCK_C)
    inverse_rms = rms_normalise(widen(values), EPS, CHANNELS)[1].to(d_u.dtype)
    normed = multiply(values, inverse_rms)
    d_scale = multiply(d_u, normed)
    if d_terms is not None:
        if CHANNELS == BLOCK_C and BLOCK_C <= 32:  # together, they have rows enough for every warp
            both = side_by_side(d_scale, d_u)
            store_field_grad(both, d_terms, terms, tl.arange(0, 2 * BLOCK_C), 2 * BLOCK_C, CHUNKS * BLOCK_C, PRECISION)
        else:
            store_field_grad(d_scale, d_terms, terms, channel, CHANNELS, CHUNKS * CHANNELS, PRECISION)
            store_field_grad(d_u, d_terms + CHANNELS, terms, channel, CHANNELS, CHUNKS * CHANNELS, PRECISION)
    d_normed = multiply(d_u, narrow(field(row, 0, channel, CHANNELS, CHUNKS, PRECISION), d_u))
    along = tl.sum(widen(multiply(d_normed, normed)), 1)[:, None] * (-1.0 / CHANNELS)
    return multiply_add(normed, along.to(d_u.dtype), d_normed), inverse_rms


class Sweep:
    """The settings and the grid of one launch. Unless it `loops`, a program takes one row."""

    def __init__(self, name: str, x: Tensor, m: Tensor, strip: dict[str, int]) -> None:
        batch, channels, height, width = x.shape
        self.config = config = settings(name, x, channels) | strip  # under autocast, x may be wider than m
        config |= {
            "CHANNELS": channels,
            "BLOCK_C": block(channels, config.get("BLOCK_C", 1 << 20)),
            "PRECISION": precision(m),
        }
        self.rows, self.grid = batch * height // PATCH, (height // PATCH, width // PATCH)
        self.strips, self.blocks = cdiv(width // PATCH, strip["TOKENS"]), cdiv(channels, config["BLOCK_C"])
        self.steps = cdiv(self.rows, splits(self.rows, self.strips * PATCH * self.blocks, config)) or 1
        self.parts = self.strips * cdiv(self.rows, self.steps)  # for each row of a patch

    def run(self, kernel: Any, *args: Any, loops: bool) -> None:
        parts, steps = (self.parts, self.steps) if loops else (self.strips * self.rows, 1)
        launch(kernel, (PATCH * parts, self.blocks), *args, self.rows, *self.grid, steps, **self.config)
