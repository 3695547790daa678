"""Cuts a batch of maps into tiles: small enough for a CPU's cache, or for the memory of another device."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.layout import new_map

# The size of a tile of a block's input. Its hidden maps are about five times as large.
THREAD_BYTES = 3 << 19
CPU_BYTES = 1 << 22  # more threads share a tile of this size, so that it stays in the last cache
DEVICE_BYTES = 1 << 24
WIDE = 64  # from this many channels, a CPU's tiles are twice as large, to spread the cost of reading the weights


def zero_padded(x: Tensor, left: int, right: int, top: int, bottom: int) -> Tensor:
    """`F.pad` writes every pixel twice."""
    if torch.is_grad_enabled() or not x.is_cpu:
        return F.pad(x, (left, right, top, bottom))
    rows, columns = top + x.shape[2], left + x.shape[3]
    out = new_map(x, *x.shape[:2], rows + bottom, columns + right)
    out[:, :, top:rows, left:columns] = x
    for axis, start, amount in ((3, 0, left), (3, columns, right), (2, 0, top), (2, rows, bottom)):
        if amount:
            out.narrow(axis, start, amount).zero_()
    return out


class Span(NamedTuple):
    """The cells from `start` to `stop` on an axis of `size` cells."""

    start: int
    stop: int
    size: int

    @property
    def cells(self) -> int:
        return self.stop - self.start

    @property
    def edges(self) -> tuple[bool, bool]:
        """Whether each end lies on the image's border."""
        return self.start == 0, self.stop == self.size

    def moved(self) -> "Span":
        """The same for all spans of this length and these edges."""
        before, after = (not edge for edge in self.edges)
        return Span(before, before + self.cells, before + self.cells + after)

    def outer(self, amount: int) -> tuple[int, int]:
        """`amount` at each end on the border, else 0."""
        first, last = self.edges
        return amount if first else 0, amount if last else 0

    def window(self, scale: int, halo: int) -> slice:
        before, after = self.outer(halo)
        return slice(self.start * scale - halo + before, self.stop * scale + halo - after)

    def trimmed(self, amount: int) -> slice:
        before, after = self.outer(amount)
        return slice(amount - before, after - amount or None)


class Tile(NamedTuple):
    """Some images, rows and columns of a grid of cells.

    A tile's piece of a map may have a *halo* of the pixels around it, except on the image's border.
    """

    images: Span
    rows: Span
    columns: Span

    def pad(self, x: Tensor, radius: int) -> tuple[Tensor, int]:
        """The input and `padding` of a convolution that uses up `radius` of the halo, and sees zeros past borders."""
        amounts = (*self.columns.outer(radius), *self.rows.outer(radius))
        if all(amounts):
            return x, radius
        return zero_padded(x, *amounts) if any(amounts) else x, 0

    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, groups: int = 1) -> Tensor:
        x, padding = self.pad(x, (weight.shape[2] - stride) // 2)
        return F.conv2d(x.to(weight.dtype), weight, bias, stride, padding, groups=groups)

    def trim(self, x: Tensor, amount: int) -> Tensor:
        """`x` with `amount` less of its halo."""
        if all(self.rows.edges + self.columns.edges):
            return x
        return x[:, :, self.rows.trimmed(amount), self.columns.trimmed(amount)]


class Cut(NamedTuple):
    """How tiles cut a tensor: a map with `scale` pixels to a cell's side, or with no scale, by images alone."""

    scale: int = 0
    halo: int = 0

    def of(self, tile: Tile) -> tuple[slice, ...]:
        images = tile.images.window(1, 0)
        if not self.scale:
            return (images,)
        return images, slice(None), tile.rows.window(*self), tile.columns.window(*self)


def whole(x: Tensor, cell: int = 1) -> Tile:
    sizes = x.shape[0], x.shape[2] // cell, x.shape[3] // cell
    return Tile(*(Span(0, size, size) for size in sizes))


def spans(size: int, most: int, least: int = 1) -> list[Span]:
    """Equal spans and a last one, so that a convolution meets few shapes. None is shorter than `least`."""
    step = max(least, math.ceil(size / math.ceil(size / max(1, most))))
    starts = range(0, max(1, size - least + 1), step)
    return [Span(start, stop, size) for start, stop in zip(starts, [*starts[1:], size], strict=True)]


def tile_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return DEVICE_BYTES
    return min(THREAD_BYTES * torch.get_num_threads(), CPU_BYTES)


def cover(x: Tensor, cell: int = 1, *, least: int = 1, widest: int | None = None, weight: float = 1) -> list[Tile]:
    """Near-square tiles of `x`, in cells of `cell` pixels. Their sides are at least `least`, which must hold any halo.

    `weight` says how much more memory than a block the work on a tile needs.
    """
    everything = whole(x, cell)
    if x.shape[0] == 0:
        return [everything]
    batch, height, width = (span.size for span in everything)
    weight /= 2 if x.is_cpu and x.shape[1] >= WIDE else 1
    cells = max(1, int(tile_bytes(x.device) / (x.element_size() * weight * x.shape[1] * cell * cell)))
    across = max(math.isqrt(cells), cells // height)
    columns = spans(width, min(across, widest or across), least)
    return stack(batch, height, columns, cells, least)


def for_inference(x: Tensor, cell: int) -> list[Tile]:
    """Backward needs a dense convolution's maps whole, or else repeats it, which costs more than it saves."""
    return [whole(x, cell)] if torch.is_grad_enabled() and x.requires_grad else cover(x, cell, least=2, weight=0.5)


def bands(x: Tensor, pixels: int) -> list[Tile]:
    """Tiles of whole rows, whose pieces of a channels-last map are contiguous."""
    return stack(x.shape[0], x.shape[2], [whole(x).columns], pixels)


def stack(batch: int, height: int, columns: list[Span], cells: int, least: int = 1) -> list[Tile]:
    rows = spans(height, cells // columns[0].cells, least)
    images = spans(batch, cells // (columns[0].cells * rows[0].cells)) if len(rows) == 1 else spans(batch, 1)
    return [Tile(image, row, column) for image in images for row in rows for column in columns]
