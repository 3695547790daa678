"""The modulation field on a tile, from the same strips, bands and knots as in the kernels. See docs/kernels.md.

Three small matrix products take the tokens to the knots, the knots across a strip's columns, and those down each
band's rows. The upsampled map is never built.
"""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import as_map, as_pixels, channels_last
from ..core.precision import autocast, widen
from ..reference import functional
from .layers import is_on_cpu
from .sums import Product, Sums, indices
from .sweep import sweep
from .tiles import Cut, Span, Tile, cover

TOKENS = Cut(1, 1)


def hats(span: Span, pixel: Tensor, token: Tensor, patch: int) -> Tensor:
    """The weight of `token` at `pixel` in the zero-padded bilinear upsampling. Both count from the span's start."""
    first, last = span.edges
    position = ((pixel + 0.5) / patch - 0.5).clamp(0 if first else -2, span.cells - 1 if last else span.cells + 1)
    inside = pixel == pixel.clamp(0 if first else -2 * patch, (span.cells if last else span.cells + 2) * patch - 1)
    return (1 - (position - token).abs()).clamp_min(0) * inside


def strip_basis(columns: Span, patch: int, like: Tensor) -> Tensor:
    """`[pixel, token and tap]`."""
    pixel = steps(0, columns.cells * patch, like)[:, None, None] + steps(-1, 2, like)
    return hats(columns, pixel, tokens_of(columns, like), patch).flatten(1)


def band_bases(rows: Span, patch: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """From the tokens to the knots, `[band and knot, token and tap]`, and from a band's knots to its rows.

    The knots are the first row, the second, the line through the second continued for a whole patch, and the last.
    Every weight from knots to rows is then a multiple of 1 / patch, and exact in 16 bits.
    """
    band = steps(0, rows.cells + 1, like)[:, None]
    row = band * patch - patch // 2 + steps(0, patch, like)
    inside = row.clamp(0 if rows.edges[0] else -patch, (rows.cells if rows.edges[1] else rows.cells + 1) * patch - 1)
    first, last = inside[:, :1], inside[:, -1:]
    pixel = torch.cat([first, first + 1, first + 2, last], dim=1)[:, :, None, None] + steps(-1, 2, like)
    knots = hats(rows, pixel, tokens_of(rows, like), patch).flatten(2)
    knots[:, 2] = torch.lerp(knots[:, 1], knots[:, 2], patch)
    between, fraction = (row > first) & (row < last), (row - first - 1) / patch
    to_rows = torch.stack([row == first, between * (1 - fraction), between * fraction, row == last], dim=2)
    return knots.flatten(0, 1), to_rows


def tokens_of(span: Span, like: Tensor) -> Tensor:
    """The span's own and its halo's, as a column."""
    before, after = span.outer(1)
    return steps(before - 1, span.cells + 1 - after, like)[:, None]


def steps(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, stop, dtype=like.dtype, device=like.device)


class Rows:
    """The product that takes knots, `[B, band, 4, N]`, to the tile's rows, `[B, H, N]`.

    A row has two knots. A CPU gathers those twice as fast as it multiplies by all four.
    """

    def __init__(self, basis: Tensor, images: int) -> None:
        self.basis, self.inside = basis, slice(basis.shape[1] // 2, -basis.shape[1] // 2)
        self.sums: list[Sums] = []
        if is_on_cpu(basis) and images:
            matrix = torch.block_diag(*basis)[self.inside]
            self.sums = [Sums.of(x, indices(images, x.shape[1]), 1) for x in (matrix, matrix.T)]

    def __call__(self, knots: Tensor) -> Tensor:
        if not self.sums:
            return (self.basis @ knots).flatten(1, 2)[:, self.inside]
        table = knots.flatten(0, 2)
        rows = Product.apply(table, *self.sums) if table.requires_grad else self.sums[0](table)
        return rows.unflatten(0, (len(knots), -1))


@torch.inference_mode(False)
def bases(
    images: int, rows: Span, columns: Span, patch: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Rows]:
    """The three products' constant factors."""
    like = widen(torch.empty(0, dtype=dtype, device=device))
    to_knots, to_rows = band_bases(rows, patch, like)
    return to_knots, strip_basis(columns, patch, like).to(dtype), Rows(to_rows.to(dtype), images)


kept_bases = functools.lru_cache(256)(bases)


class Field:
    """Evaluates the field of `m`, with `channels` to a chunk."""

    def __init__(self, m: Tensor, channels: int, patch: int) -> None:
        self.channels, self.patch = channels, patch
        # A fake tensor or a CUDA graph must not meet another call's tensors.
        self.bases = kept_bases if is_on_cpu(m) else functools.cache(bases)

    def tiles(self, x: Tensor, cell: int, weight: float = 1) -> list[Tile]:
        """A strip's work for each pixel grows with its width. A lone tile saves more than that in calls."""
        if not x.is_cpu:
            return cover(x, cell, widest=32, weight=weight)
        wide = cover(x, cell, widest=12, weight=weight)
        return wide if len(wide) == 1 else cover(x, cell, widest=4, weight=weight)

    def chunks(self, tile: Tile, m: Tensor, weight: Tensor | None, bias: Tensor | None) -> Iterator[Tensor]:
        """Each chunk in turn, as `[B, H, W, C]`, from the tile's `TOKENS`."""
        if weight is None or bias is None:
            for chunk in tile.trim(m, 1).split(self.channels, dim=1):
                yield as_pixels(F.interpolate(channels_last(chunk), scale_factor=self.patch, mode="nearest"))
            return
        images, rows, columns = tile
        to_knots, across, down = self.bases(images.cells, rows.moved(), columns.moved(), self.patch, m.dtype, m.device)
        tokens = widen(m).unflatten(1, (-1, self.channels))
        tokens = tokens.permute(1, 0, 3, 4, 2).contiguous()  # [chunk, B, row, column, C]
        terms = torch.addcmul(bias, tokens[:, :, :, None, :, None], weight).flatten(0, 1).flatten(1, 2)
        knots = torch.bmm(to_knots.expand(terms.shape[0], -1, -1), terms.flatten(2))
        knots = knots.view(*tokens.shape[:2], rows.cells + 1, 4, *terms.shape[2:]).to(m.dtype)
        strips = torch.bmm(across.expand(knots.shape[:4].numel(), -1, -1), knots.flatten(4, 5).flatten(0, 3))
        for chunk in strips.view(*knots.shape[:4], across.shape[0] * self.channels):
            yield down(chunk).unflatten(2, (-1, self.channels))

    def weights(self, weight: Tensor | None, bias: Tensor | None) -> list[Tensor | None]:
        """The smoothing's weights, laid out for `chunks`. The centre tap's basis sums to one: it carries the bias."""
        if weight is None or bias is None:
            return [None, None]
        taps = widen(weight).reshape(-1, self.channels, 3, 3).permute(0, 2, 3, 1).contiguous()
        centre = F.pad(widen(bias).reshape(-1, 1, 1, self.channels), (0, 0, 1, 1, 1, 1))
        return [x[:, None, None, :, None] for x in (taps, centre)]


def modulation_field(m: Tensor, weight: Tensor, bias: Tensor, patch: int) -> Tensor:
    if patch < 8 or patch % 2:  # an outer band must hold four knots
        return functional.modulation_field(channels_last(m), weight.to(memory_format=torch.channels_last), bias, patch)
    field, m = Field(m, m.shape[1], patch), channels_last(autocast(m))

    def step(tile: Tile, m: Tensor, *smooth: Tensor) -> Tensor:
        return channels_last(as_map(next(field.chunks(tile, m, *smooth))))

    tiles = field.tiles(m, 1, patch * patch / 2)  # it has no hidden maps
    return sweep(step, tiles, [(m, TOKENS)], field.weights(weight, bias), Cut(patch))
