"""Dense 3 x 3 and 5 x 5 convolutions in fp32 on a CPU, with a quarter of the multiplications or fewer.

Each cell of 4 x 4 outputs is a product of polynomials, which Winograd's method evaluates at a few points, multiplies
there and interpolates. docs/portable.md has the error.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from ..core.layout import as_map, as_pixels
from .layers import has_slow_products, is_on_cpu, pointwise
from .memory import hold_heap, new_whole_map
from .sums import Sums, indices
from .tiles import Span, Tile, spans, zero_padded

CELL = 4
POINTS = {3: (0, 0.625, -0.625, 1.5, -1.5), 5: (0, 1, -1, 0.5, -0.5, 2, -2)}  # by the kernel's size; and infinity
BAND_CELLS = 160  # transformed at once by each thread
LEAST_PIXELS = 1024  # fewer do not repay the weight's transform
LEAST_PRODUCTS = 20_000  # nor do fewer multiplications a pixel repay the map's

Padding = tuple[int, ...]  # left, right, top, bottom


def powers(size: int, terms: int) -> Tensor:
    """`[point, term]`: evaluates a polynomial. At infinity, that gives its last term."""
    points = torch.tensor(POINTS[size], dtype=torch.float64, device="cpu")
    return torch.cat([torch.vander(points, terms, increasing=True), points.new_ones(terms).diag()[-1:]])


@functools.lru_cache(64)
def to_points(size: int, rows: int, columns: int, gradient: bool, by_cell: bool) -> tuple[Sums, Sums]:
    """From a band's pixels to `[point, cell]`, or to `[cell, point]`. A cell's inputs overlap the next one's."""
    points = CELL + size - 1
    matrix = (powers(size, CELL) if gradient else torch.linalg.inv(powers(size, points)).T).float()
    window = matrix.shape[1]
    pixels = indices((rows - 1) * CELL + window, (columns - 1) * CELL + window)
    halfway = indices(rows, points, pixels.shape[1]).unfold(2, window, CELL)
    across = Sums.of(matrix, halfway.transpose(1, 2), 3) if by_cell else Sums.of(matrix, halfway.transpose(0, 1), 1)
    return Sums.of(matrix, pixels.unfold(0, window, CELL), 1), across


@functools.lru_cache(64)
def to_pixels(size: int, rows: int, columns: int, by_cell: bool) -> tuple[Sums, Sums]:
    """From the products at the points to a band's pixels."""
    matrix, points = powers(size, CELL).T.float(), CELL + size - 1
    if by_cell:
        products = indices(rows, columns, points, points).transpose(1, 2)
    else:
        products = indices(points, points, rows, columns).permute(2, 0, 3, 1)
    return Sums.of(matrix, products, 3), Sums.of(matrix, indices(rows, points, columns * CELL).mT, 1)


def bands(batch: int, height: int, width: int) -> Iterator[tuple[int, Span, Span]]:
    """An image, and some rows and columns of its cells."""
    cells = BAND_CELLS * min(torch.get_num_threads(), 4)
    across = spans(-(-width // CELL), cells // 4)
    down = spans(-(-height // CELL), cells // across[0].cells)
    return ((image, rows, columns) for image in range(batch) for rows in down for columns in across)


def at_points(x: Tensor, rows: Span, columns: Span, size: int, padding: Padding | None, by_cell: bool) -> Tensor:
    """A band of one image, `[H, W, C]`, as a table of rows. With no padding, `x` is an output's gradient."""
    reach, (left, _, top, _) = (0, (0, 0, 0, 0)) if padding is None else (size - 1, padding)
    top, left = rows.start * CELL - top, columns.start * CELL - left
    bottom, right = top + rows.cells * CELL + reach, left + columns.cells * CELL + reach
    x, beyond = x[max(top, 0) : bottom, max(left, 0) : right], (-left, right - x.shape[1], -top, bottom - x.shape[0])
    if max(beyond) > 0:
        x = as_pixels(zero_padded(as_map(x[None]), *(max(amount, 0) for amount in beyond)))[0]
    down, across = to_points(size, rows.cells, columns.cells, padding is None, by_cell)
    return across(down(x.flatten(0, 1)))


@functools.cache
@torch.inference_mode(False)
def evaluation(size: int) -> Tensor:
    """`[points^2, size^2]`, for a kernel."""
    return torch.kron(*2 * [powers(size, size)]).float()


class Filter:
    """A weight at the points. MKL wants each point's cells together, and oneDNN each cell's points."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, (self.outputs, inputs, self.size, _) = weight, weight.shape
        self.values = (evaluation(self.size) @ weight.flatten(0, 1).flatten(1).T).view(-1, self.outputs, inputs)
        self.by_cell = has_slow_products()

    def products(self, table: Tensor) -> Tensor:
        points, outputs, inputs = self.values.shape
        if not self.by_cell:
            return torch.bmm(table.view(points, -1, inputs), self.values.mT).view(-1, outputs)
        cells, weight = as_map(table.view(1, 1, -1, points * inputs)), self.values.view(-1, inputs, 1, 1)
        return as_pixels(pointwise(cells, weight, groups=points)).reshape(-1, outputs)

    def __call__(self, x: Tensor, bias: Tensor | None, padding: Padding) -> Tensor:
        hold_heap()
        height, width = x.shape[2] + sum(padding[2:]) - self.size + 1, x.shape[3] + sum(padding[:2]) - self.size + 1
        out = new_whole_map(x, len(x), self.outputs, height, width)
        inputs, outputs = as_pixels(x), as_pixels(out)
        for image, rows, columns in bands(len(x), height, width):
            across, down = to_pixels(self.size, rows.cells, columns.cells, self.by_cell)
            table = at_points(inputs[image], rows, columns, self.size, padding, self.by_cell)
            part = down(across(self.products(table))).view(rows.cells * CELL, -1, self.outputs)
            place = outputs[image, rows.window(CELL, 0), columns.window(CELL, 0)]
            part = part[: place.shape[0], : place.shape[1]]
            place.copy_(part) if bias is None else torch.add(part, bias, out=place)
        return out


def weight_gradient(x: Tensor, grad: Tensor, size: int, padding: Padding) -> Tensor:
    total = x.new_zeros((CELL + size - 1) ** 2, grad.shape[1], x.shape[1])
    for image, rows, columns in bands(len(x), *grad.shape[2:]):
        outputs, inputs = (
            at_points(as_pixels(maps)[image], rows, columns, size, amounts, False).unflatten(0, (len(total), -1))
            for maps, amounts in ((grad, None), (x, padding))
        )
        total.baddbmm_(outputs.mT, inputs)
    return (total.flatten(1).T @ evaluation(size)).view(*total.shape[1:], size, size)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return Filter(weight)(x, bias, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, padding = ctx.saved_tensors, ctx.needs_input_grad, ctx.padding
        size = weight.shape[2]
        d_x = d_weight = None
        with torch.autocast("cpu", enabled=False):
            if needs[0]:
                rest = tuple(size - 1 - amount for amount in padding)
                d_x = Convolution.apply(grad, weight.flip(2, 3).transpose(0, 1), None, rest)
            if needs[1] and torch.is_grad_enabled():  # for a second derivative
                d_weight = conv2d_weight(F.pad(x, padding), weight.shape, grad)
            elif needs[1]:
                d_weight = weight_gradient(x, grad, size, padding)
        return d_x, d_weight, grad.sum((0, 2, 3)) if needs[2] else None, None


def pays(x: Tensor, weight: Tensor) -> bool:
    """16 bits are too few for it, and so are the products of a lowered `set_float32_matmul_precision`."""
    backend: Any = torch.backends.mkldnn
    return (
        is_on_cpu(x)
        and weight.dtype == torch.float32
        and x[:, 0].numel() >= LEAST_PIXELS
        and weight.numel() >= LEAST_PRODUCTS
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and backend.is_available()
        and backend.enabled
        and {backend.matmul.fp32_precision, backend.conv.fp32_precision} <= {"none", "ieee"}
    )


class Dense:
    """`Tile.conv` at a stride of 1. It transforms each weight once, so it must not outlive a sweep."""

    def __init__(self) -> None:
        self.filters: dict[int, Filter] = {}

    def __call__(self, tile: Tile, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not pays(x, weight):
            return tile.conv(x, weight, bias)
        x, radius = x.float(), weight.shape[2] // 2
        padding = (*tile.columns.outer(radius), *tile.rows.outer(radius))
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
            return Convolution.apply(x, weight, bias, padding)
        if id(weight) not in self.filters:
            self.filters[id(weight)] = Filter(weight)
        return self.filters[id(weight)](x, bias, padding)
