"""SCC and the DPPB. As in the kernels, one sweep compresses, MDTA mixes the tokens, and a second does the rest."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import as_map, as_pixels, channels_last
from ..core.precision import autocast, residual_stream, widen
from ..reference.functional import PATCH, RMS_NORM_EPS, DPPBWeights, SCCWeights
from .denoise import mdta
from .field import TOKENS, Field
from .layers import add_product, gelu_, pointwise, prepared
from .sweep import sweep
from .tiles import Cut, Tile, cover, whole


def add_product_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total + a * b`. It may overwrite `b`, which keeps fewer maps in the cache."""
    if torch.is_grad_enabled() or not total.dtype == a.dtype == b.dtype:
        return add_product(total, a, b)
    return torch.addcmul(total, a, b, out=b)


def inverse_rms(x: Tensor, axis: int, eps: float) -> Tensor:
    """In one pass, but five times slower along a strided axis, and with no second derivative at zero."""
    norm = widen(torch.linalg.vector_norm(x, dim=axis, keepdim=True))
    return norm.square_().div_(x.shape[axis]).add_(eps).rsqrt_()


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """On a tile, `[B, H, W, C]`. It may overwrite the field."""
    if torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad):
        return add_product(shift, scale, F.rms_norm(x, x.shape[3:], eps=RMS_NORM_EPS))
    factor = inverse_rms(x, 3, RMS_NORM_EPS).to(x.dtype)
    if x.dtype == scale.dtype != torch.float16:  # in which the scale times a black pixel's factor can overflow
        return shift.addcmul_(scale.mul_(factor), x)
    return add_product_(shift, scale, x * factor)


def rms_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """In any layout. Only backward has enough maps to repay tiles."""
    if x.stride(1) == 1 and not torch.is_grad_enabled():
        wide = widen(x)
        return add_product_(shift, scale, (wide * inverse_rms(wide, 1, eps)).to(x.dtype))

    def step(tile: Tile, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        wide = widen(x)
        squares = wide.square()
        factor = torch.rsqrt(squares.sum(1, keepdim=True) / x.shape[1] + eps)
        normed = torch.mul(wide, factor, out=None if torch.is_grad_enabled() else squares)
        return add_product_(shift, scale, normed.to(x.dtype))

    tiled = x.requires_grad and torch.is_grad_enabled() and x.stride(1) == 1  # tiles are joined channels-last
    return sweep(step, cover(x) if tiled else [whole(x)], [(t, Cut(1)) for t in (x, scale, shift)], [], Cut(1))


def matrix_and_bias(weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [autocast(weight).flatten(1), autocast(bias)]


def compress(pixels: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    folded = pixels.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3).flatten(3)
    return as_map(F.linear(folded.to(weight.dtype), weight, bias))


def expand(tokens: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    """Unfolded by strides alone: `[B, h, patch, w, patch, C]`."""
    rows = as_pixels(tokens).contiguous()  # or else torch makes a product of each row
    return F.linear(rows, weight, bias).unflatten(3, (patch, patch, -1)).transpose(2, 3)


def scc_attention(x: Tensor, weights: SCCWeights, patch: int) -> Tensor:
    def first(tile: Tile, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return compress(as_pixels(x), weight, bias, patch)

    def second(tile: Tile, tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return as_map(expand(tokens, weight, bias, patch).flatten(3, 4).flatten(1, 2))

    tiles = cover(x, patch)
    tokens = mdta(sweep(first, tiles, [(x, Cut(patch))], matrix_and_bias(*weights[:2]), Cut(1)), weights.mdta)
    return sweep(second, tiles, [(tokens, Cut(1))], matrix_and_bias(*weights[6:]), Cut(patch))


def compress_step(field: Iterator[Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return compress(modulate(as_pixels(x), next(field), next(field)), weight, bias, PATCH)


def ffn_step(field: Iterator[Tensor], x: Tensor, *ffn: Tensor) -> Tensor:
    hidden = gelu_(pointwise(as_map(modulate(as_pixels(x), next(field), next(field))), *ffn[:2]))
    update = pointwise(hidden, *ffn[2:])
    return add_product_(x, as_map(next(field)), update)


def expand_step(
    field: Iterator[Tensor], x: Tensor, tokens: Tensor, weight: Tensor, bias: Tensor, *ffn: Tensor
) -> Tensor:
    update, pixels = expand(tokens, weight, bias, PATCH), as_pixels(x)
    mixed = add_product_(pixels.view(update.shape), update, next(field).view(update.shape))
    return ffn_step(field, as_map(mixed.reshape(pixels.shape)), *ffn)


def dppb(x: Tensor, m: Tensor, weights: DPPBWeights) -> Tensor:
    x, m, channels = channels_last(residual_stream(x)), channels_last(autocast(m)), x.shape[1]
    field, ffn, scc = Field(m, channels, PATCH), [prepared(w) for w in weights.ffn], weights.attention
    tiles, smooth = field.tiles(x, PATCH), field.weights(*weights[:2])
    all_chunks = field.chunks(tiles[0], m, *smooth)

    def run(step: Callable[..., Tensor], part: slice, tokens: list[Tensor], shared: list[Tensor], scale: int) -> Tensor:
        """A sweep of `step`, which reads a `part` of the field's chunks. A lone tile needs only one table for both."""
        cut = [(x, Cut(PATCH)), *((grid, Cut(1)) for grid in tokens)]
        if len(tiles) == 1:
            return sweep(lambda tile, *rest: step(all_chunks, *rest), tiles, cut, shared, Cut(scale))

        def with_field(tile: Tile, m: Tensor, *rest: Tensor) -> Tensor:
            return step(field.chunks(tile, m, *rest[-2:]), *rest[:-2])

        own = m[:, part.start * channels : part.stop * channels], TOKENS
        return sweep(
            with_field, tiles, [own, *cut], [*shared, *(w if w is None else w[part] for w in smooth)], Cut(scale)
        )

    if scc is None:
        return run(ffn_step, slice(0, 3), [], ffn, PATCH)
    tokens = mdta(run(compress_step, slice(0, 2), [], matrix_and_bias(*scc[:2]), 1), scc.mdta)
    return run(expand_step, slice(2, 6), [tokens], [*matrix_and_bias(*scc[6:]), *ffn], PATCH)
