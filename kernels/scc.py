"""Spatial-channel compaction: fold, compress, MDTA, expand, unfold.

In a channels-last map, each row of a patch is one run of `RUN = PATCH * C` values, already in the folded order. So the
fold is only addressing, and three matrix products serve both directions: patches to tokens, tokens to patches, and
their outer product. A program shares each slice of a weight among `BLOCK_T` patches.
"""

from collections.abc import Sequence
from typing import Any, cast

import triton
import triton.language as tl
from torch import Tensor

from ..core.layout import channels_last, new_map
from ..reference.functional import SCCWeights
from .common.launch import Grads, block, cdiv, dense, kernel, launch, new_sums, precision, settings, splits
from .common.partial_sums import add_partials
from .common.tiles import dot, load_tile, load_vector, store_tile
from .dconv import BARE
from .mdta import attend, new_summary, qkv_dconv
from .mdta_backward import mdta_backward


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
        total = dot(values, tl.load(weight + offsets, mask=mask, other=0.0), total, PRECISION)
    store_tile(total, partials, tl.program_id(1).to(tl.int64) * tokens + token, token < tokens, lane, DIM)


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
    total = dot(values, tl.trans(tl.load(weight + offsets, mask=mask, other=0.0)), None, PRECISION)
    if bias is not None:
        total += load_vector(bias + row * RUN, within, RUN)
    store_tile(total, out, patch_runs(token, row, width, PATCH), token < tokens, within, RUN)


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


class Compaction:
    """One SCC on channels-last maps of `shape`. Its dots run in the dtype of its weights.

    Forward is `compress`, `mix`, `expand`; backward is `expand_backward`, `mix_backward`, `input_grad`,
    `compress_grads`. A DPPB does some of these steps in its own kernels.
    """

    def __init__(self, shape: tuple[int, ...], weights: SCCWeights, patch: int) -> None:
        batch, channels, height, width = self.shape = shape
        self.weights, self.patch, self.dim = SCCWeights(*dense(*weights)), patch, weights.compress_bias.shape[0]
        self.token_shape = (batch, self.dim, height // patch, width // patch)
        self.tokens = batch * (height // patch) * (width // patch)
        self.sizes = (self.tokens, width // patch)
        self.settings: dict[str, Any] = settings("scc", weights.compress_weight, channels) | {
            "RUN": patch * channels, "DIM": self.dim, "PATCH": patch, "BLOCK_D": block(self.dim),
            "PRECISION": precision(weights.compress_weight),
        }  # fmt: skip
        block_r = self.settings["BLOCK_R"] = block(patch * channels, self.settings["BLOCK_R"])
        self.tiles, self.slices = cdiv(self.tokens, self.settings["BLOCK_T"]), patch * cdiv(patch * channels, block_r)

    def compress(self, x: Tensor) -> Tensor:
        """Partial sums `[parts, tokens, dim]` of the tokens, without the bias."""
        return self.to_tokens(x, self.weights.compress_weight, expand=False)

    def mix(self, partials: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens before and after MDTA, and its summary: all that backward needs beside the input."""
        qkv = qkv_dconv(self.token_shape, self.weights.mdta)
        source = qkv.stored(partials, None, self.weights.compress_bias, parts=partials.shape[0], keep=True)
        return (tokens := cast(Tensor, source.normed)), *attend(qkv, source, self.weights.mdta, tokens, BARE)

    def expand(self, mixed: Tensor) -> Tensor:
        return self.to_patches(mixed, self.weights.expand_weight, self.weights.expand_bias, expand=True)

    def expand_backward(self, grad: Tensor, mixed: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, Grads]:
        """Partial sums of the gradient of `mixed`, and of the last two weights'. `needs` is for x and all eight."""
        d_expand = self.outer_product(grad, mixed, *self.weights[6:], needs[7:], expand=True)
        return self.to_tokens(grad, self.weights.expand_weight, expand=True) if any(needs[:7]) else None, d_expand

    def mix_backward(
        self, partials: Tensor | None, saved: Sequence[Tensor], needs: Sequence[bool]
    ) -> tuple[Tensor | None, Grads]:
        """The gradient of the tokens, if the input or `compress` needs it, and those of MDTA's weights."""
        if partials is None:
            return None, (None,) * 4
        tokens, mixed, summary = saved[:3]
        add_partials([partials], [d_mixed := new_map(mixed)], self.tokens, few=True)
        mdta_needs = (any(needs[:3]), False, False, *needs[3:7])
        d_tokens, _, _, *d_mdta = mdta_backward(d_mixed, tokens, BARE, self.weights.mdta, summary, mdta_needs)
        return d_tokens, tuple(d_mdta)

    def input_grad(self, d_tokens: Tensor) -> Tensor:
        return self.to_patches(d_tokens, self.weights.compress_weight, None, expand=False)

    def compress_grads(self, x: Tensor | None, d_tokens: Tensor | None, needs: Sequence[bool]) -> Grads:
        if x is None or d_tokens is None or not any(needs):
            return None, None
        return self.outer_product(channels_last(x), d_tokens, *self.weights[:2], needs, expand=False)

    def to_tokens(self, x: Tensor, weight: Tensor, *, expand: bool) -> Tensor:
        # Enough rows in a program that its fp32 partial sums are small beside what it reads.
        divisors = (rows for rows in range(1, self.patch) if self.patch % rows == 0)
        parts = self.patch // next((n for n in divisors if n * self.settings["RUN"] >= 64 * self.dim), self.patch)
        partials = new_sums(x, parts, self.tokens, self.dim)
        launch(
            scc_compress_kernel, (self.tiles, parts), x, weight, partials, *self.sizes,
            EXPAND=expand, SLICES=self.slices // parts, **self.settings,
        )  # fmt: skip
        return partials

    def to_patches(self, z: Tensor, weight: Tensor, bias: Tensor | None, *, expand: bool) -> Tensor:
        out = new_map(z, *self.shape)
        grid = (self.tiles * self.slices,)
        launch(scc_expand_kernel, grid, z, weight, bias, out, *self.sizes, EXPAND=expand, **self.settings)
        return out

    def outer_product(
        self, x: Tensor, z: Tensor, weight: Tensor, bias: Tensor, needs: Sequence[bool], *, expand: bool
    ) -> Grads:
        if not any(needs):
            return None, None
        count = splits(cdiv(self.tiles, 8), self.slices, self.settings)
        d_weight = new_sums(x, count, weight.numel()) if needs[0] else None
        d_bias = new_sums(x, count, bias.numel()) if needs[1] else None
        launch(
            scc_weight_bwd_kernel, (self.slices, count), x, z, d_weight, d_bias, *self.sizes,
            EXPAND=expand, **self.settings,
        )  # fmt: skip
        return d_weight, d_bias


def new_saved(x: Tensor, weights: SCCWeights, patch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Uninitialised results of `Compaction.mix`."""
    shape = (x.shape[0], weights.compress_bias.shape[0], x.shape[2] // patch, x.shape[3] // patch)
    return new_map(weights.qkv_weight, *shape), new_map(weights.qkv_weight, *shape), new_summary(x, weights.mdta)


def scc_forward(x: Tensor, weights: SCCWeights, patch: int) -> tuple[Tensor, ...]:
    """The result, then what backward needs."""
    scc = Compaction(x.shape, weights, patch)
    saved = scc.mix(scc.compress(channels_last(x)))
    return scc.expand(saved[1]), *saved


def scc_backward(
    grad: Tensor, x: Tensor, weights: SCCWeights, saved: Sequence[Tensor], patch: int, needs: Sequence[bool]
) -> Grads:
    """The gradients of `x` and of the eight weights."""
    scc = Compaction(x.shape, weights, patch)
    d_mixed, d_expand = scc.expand_backward(channels_last(grad), saved[1], needs)
    d_tokens, d_mdta = scc.mix_backward(d_mixed, saved, needs)
    d_x = scc.input_grad(d_tokens) if needs[0] and d_tokens is not None else None
    return d_x, *scc.compress_grads(x, d_tokens, needs[1:3]), *d_mdta, *d_expand
