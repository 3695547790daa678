"""Spatial-channel compaction: fold, compress, MDTA, expand, unfold.

In a channels-last map, each row of a patch is one run of `RUN = PATCH * C` values, already in the folded order. So the
fold is only addressing, and three matrix products serve both directions: patches to tokens, tokens to patches, and
their outer product. A program shares each slice of a weight among `BLOCK_T` patches.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..reference.functional import SCCWeights
from .launch import Grads, block, cdiv, channels_last, kernel, launch, new_map, new_sums, precision, splits
from .mdta import mdta_forward
from .mdta_backward import mdta_backward
from .partial_sums import add_partials, weight_grad
from .tiles import dot, load_tile, load_vector, store_tile


@triton.jit
def patch_runs(token: tl.tensor, row: tl.tensor, width: tl.tensor, PATCH: tl.constexpr) -> tl.tensor:
    """Which run of the map holds row `row` of each token's patch."""
    return ((token // width).to(tl.int64) * PATCH + row) * width + token % width


@triton.jit
def weight_tile(
    row: tl.tensor,
    within: tl.tensor,
    lane: tl.tensor,
    RUN: tl.constexpr,
    DIM: tl.constexpr,
    PATCH: tl.constexpr,
    EXPAND: tl.constexpr,
) -> tl.tuple:
    """Offsets and mask of `[within, lane]` for one row of a patch, in the weight of `expand` or else of `compress`."""
    folded = (row * RUN + within)[:, None]
    if EXPAND:
        offsets = folded * DIM + lane[None, :]
    else:
        offsets = folded + lane[None, :] * (PATCH * RUN)
    return offsets, (within < RUN)[:, None] & (lane < DIM)[None, :]


@triton.jit
def program_run(index: tl.tensor, RUN: tl.constexpr, BLOCK_R: tl.constexpr) -> tl.tuple:
    """Slice number `index` of a patch: its row, and its places within that run."""
    BLOCKS: tl.constexpr = (RUN + BLOCK_R - 1) // BLOCK_R
    return index // BLOCKS, index % BLOCKS * BLOCK_R + tl.arange(0, BLOCK_R)


@kernel
def scc_compress_kernel(
    x: tl.tensor,  # [B * h, PATCH, width, RUN]
    weight: tl.tensor,
    partials: tl.tensor,  # [splits, tokens, DIM]
    tokens: int,
    width: int,
    RUN: tl.constexpr,
    DIM: tl.constexpr,
    PATCH: tl.constexpr,
    EXPAND: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_D)
    total = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
    for step in range(SLICES):
        row, within = program_run(tl.program_id(1) * SLICES + step, RUN, BLOCK_R)
        values = load_tile(x, patch_runs(token, row, width, PATCH), token < tokens, within, RUN)
        offsets, mask = weight_tile(row, within, lane, RUN, DIM, PATCH, EXPAND)
        total = dot(values, tl.load(weight + offsets, mask=mask, other=0.0).to(values.dtype), total, PRECISION)
    store_tile(partials, tl.program_id(1).to(tl.int64) * tokens + token, token < tokens, lane, DIM, total)


@kernel
def scc_expand_kernel(
    z: tl.tensor,  # [tokens, DIM]
    weight: tl.tensor,
    bias: tl.tensor,  # [PATCH, RUN], or None
    out: tl.tensor,  # [B * h, PATCH, width, RUN]
    tokens: int,
    width: int,
    RUN: tl.constexpr,
    DIM: tl.constexpr,
    PATCH: tl.constexpr,
    EXPAND: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = PATCH * ((RUN + BLOCK_R - 1) // BLOCK_R)
    token, lane = tl.program_id(0) // SLICES * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_D)
    row, within = program_run(tl.program_id(0) % SLICES, RUN, BLOCK_R)
    values = load_tile(z, token, token < tokens, lane, DIM)
    offsets, mask = weight_tile(row, within, lane, RUN, DIM, PATCH, EXPAND)
    total = dot(values, tl.trans(tl.load(weight + offsets, mask=mask, other=0.0).to(values.dtype)), None, PRECISION)
    if bias is not None:
        total += load_vector(bias + row * RUN, within, RUN)[None, :]
    store_tile(out, patch_runs(token, row, width, PATCH), token < tokens, within, RUN, total)


@kernel
def scc_weight_bwd_kernel(
    x: tl.tensor,  # [B * h, PATCH, width, RUN]
    z: tl.tensor,  # [tokens, DIM]
    d_weight: tl.tensor,  # [splits, PATCH * RUN * DIM], or None
    d_bias: tl.tensor,  # [splits, PATCH * RUN] for `expand` and [splits, DIM] for `compress`, or None
    tokens: int,
    width: int,
    RUN: tl.constexpr,
    DIM: tl.constexpr,
    PATCH: tl.constexpr,
    EXPAND: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Sums `x^T z` over patches. The gradient is `x` for `expand`, and `z` for `compress`."""
    split, lane = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_D)
    row, within = program_run(tl.program_id(0), RUN, BLOCK_R)
    total = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    grad_total = tl.zeros((BLOCK_T, BLOCK_R if EXPAND else BLOCK_D), tl.float32)
    for first in range(tl.program_id(1) * BLOCK_T, tokens, tl.num_programs(1) * BLOCK_T):
        token = first + tl.arange(0, BLOCK_T)
        patches = load_tile(x, patch_runs(token, row, width, PATCH), token < tokens, within, RUN)
        values = load_tile(z, token, token < tokens, lane, DIM)
        total = dot(tl.trans(patches), values, total, PRECISION)
        grad_total += (patches if EXPAND else values).to(tl.float32)
    if d_weight is not None:
        offsets, mask = weight_tile(row, within, lane, RUN, DIM, PATCH, EXPAND)
        tl.store(d_weight + split * (PATCH * RUN * DIM) + offsets, total, mask=mask)
    if d_bias is not None:
        if EXPAND:
            tl.store(d_bias + (split * PATCH + row) * RUN + within, tl.sum(grad_total, 0), mask=within < RUN)
        else:
            tl.store(d_bias + split * DIM + lane, tl.sum(grad_total, 0), mask=(lane < DIM) & (tl.program_id(0) == 0))


class Patches:
    """The three products between a channels-last map shaped like `x` and tokens of `dim` channels.

    `expand=True` says that `weight` is laid out as `expand`'s, and False as `compress`'s.
    """

    def __init__(self, x: Tensor, dim: int, patch: int) -> None:
        batch, channels, height, width = self.shape = x.shape
        self.token_shape = (batch, dim, height // patch, width // patch)
        self.tokens = batch * (height // patch) * (width // patch)
        self.sizes = (self.tokens, width // patch)
        block_r = block(patch * channels, 256 // x.element_size())
        self.slices_a_row = cdiv(patch * channels, block_r)
        self.settings: dict[str, Any] = {
            "RUN": patch * channels, "DIM": dim, "PATCH": patch,
            "BLOCK_T": 64, "BLOCK_R": block_r, "BLOCK_D": block(dim), "PRECISION": precision(x),
        }  # fmt: skip
        self.tiles, self.slices = cdiv(self.tokens, self.settings["BLOCK_T"]), patch * self.slices_a_row

    def compress(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, expand: bool) -> Tensor:
        patch, dim = self.settings["PATCH"], self.settings["DIM"]
        # Enough rows in a program that its fp32 partial sums are small beside what it reads.
        rows = next((n for n in range(1, patch) if patch % n == 0 and n * self.settings["RUN"] >= 64 * dim), patch)
        partials = new_sums(x, patch // rows, self.tokens, dim)
        launch(
            scc_compress_kernel, (self.tiles, patch // rows), x, weight.contiguous(), partials, *self.sizes,
            EXPAND=expand, SLICES=rows * self.slices_a_row, **self.settings,
        )  # fmt: skip
        bias = None if bias is None else bias.contiguous()
        return add_partials(partials, new_map(x, *self.token_shape), bias, few=True)

    def expand(self, z: Tensor, weight: Tensor, bias: Tensor | None, *, expand: bool) -> Tensor:
        out, bias = new_map(z, *self.shape), None if bias is None else bias.contiguous()
        launch(
            scc_expand_kernel, (self.tiles * self.slices,), z, weight.contiguous(), bias, out, *self.sizes,
            EXPAND=expand, **self.settings,
        )  # fmt: skip
        return out

    def weight_grads(
        self, x: Tensor, z: Tensor, weight: Tensor, bias: Tensor, needs: Sequence[bool], *, expand: bool
    ) -> Grads:
        if not any(needs):
            return None, None
        count = splits(cdiv(self.tiles, 8), self.slices)
        d_weight = new_sums(x, count, weight.numel()) if needs[0] else None
        d_bias = new_sums(x, count, bias.numel()) if needs[1] else None
        launch(
            scc_weight_bwd_kernel, (self.slices, count), x, z, d_weight, d_bias, *self.sizes,
            EXPAND=expand, **self.settings,
        )  # fmt: skip
        return weight_grad(d_weight, weight, few=True), weight_grad(d_bias, bias, few=True)


def scc_forward(x: Tensor, weights: SCCWeights, patch: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result; then, for backward, the tokens before and after MDTA, and its summary."""
    patches = Patches(x, weights.compress_bias.shape[0], patch)
    tokens = patches.compress(channels_last(x), weights.compress_weight, weights.compress_bias, expand=False)
    mixed, summary = mdta_forward(tokens, weights.mdta)
    return patches.expand(mixed, weights.expand_weight, weights.expand_bias, expand=True), tokens, mixed, summary


def scc_backward(
    grad: Tensor, x: Tensor, weights: SCCWeights, saved: Sequence[Tensor], patch: int, needs: Sequence[bool]
) -> Grads:
    """The gradients of `x` and of the eight weights."""
    tokens, mixed, summary = saved
    need_x, need_compress, need_mdta, need_expand = needs[0], needs[1:3], needs[3:7], needs[7:]
    patches, grad = Patches(x, tokens.shape[1], patch), channels_last(grad)
    d_expand = patches.weight_grads(grad, mixed, *weights[6:], need_expand, expand=True)
    if not any(needs[:7]):
        return *(None,) * 7, *d_expand

    d_mixed = patches.compress(grad, weights.expand_weight, None, expand=True)
    d_tokens, *d_mdta = mdta_backward(d_mixed, tokens, weights.mdta, summary, (any(needs[:3]), *need_mdta))
    if d_tokens is None:
        return None, None, None, *d_mdta, *d_expand
    x = channels_last(x) if any(need_compress) else x
    d_compress = patches.weight_grads(x, d_tokens, *weights[:2], need_compress, expand=False)
    d_x = patches.expand(d_tokens, weights.compress_weight, None, expand=False) if need_x else None
    return d_x, *d_compress, *d_mdta, *d_expand
