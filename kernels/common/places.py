"""`@triton.jit` pieces that lay two-dimensional tiles over an image and move them, for kernels that read neighbours."""

import triton
import triton.language as tl


@triton.jit
def program_place(
    program: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    BLOCK_P: tl.constexpr,
    TILE_W: tl.constexpr,
) -> tl.tuple:
    """A program covers `steps` tiles of one image, and this is the first.

    A *place* is (image, top, left, the lanes' rows and columns from there, height, width).
    """
    across, down = tl.cdiv(width, TILE_W), tl.cdiv(height, BLOCK_P // TILE_W * steps)
    lane = tl.arange(0, BLOCK_P)
    top, left = program // across % down * (BLOCK_P // TILE_W * steps), program % across * TILE_W
    return (program // across // down).to(tl.int64), top, left, lane // TILE_W, lane % TILE_W, height, width


@triton.jit
def moved(place: tl.tuple, down: tl.tensor, right: tl.tensor) -> tl.tuple:
    return place[0], place[1] + down, place[2] + right, place[3], place[4], place[5], place[6]


@triton.jit
def stepped(place: tl.tuple, step: tl.tensor, TILE_W: tl.constexpr) -> tl.tuple:
    return moved(place, step * (place[3].shape[0] // TILE_W), 0)


@triton.jit
def is_inside(place: tl.tuple) -> tl.tensor:
    """Unsigned, one comparison covers both edges."""
    _, top, left, row, column, height, width = place
    return ((top + row).to(tl.uint32) < height.to(tl.uint32)) & ((left + column).to(tl.uint32) < width.to(tl.uint32))


@triton.jit
def pixels(place: tl.tuple) -> tl.tuple:
    """The place as `load_pixels` takes it."""
    image, top, left, row, column, height, width = place
    return (image * height + top) * width + left, row * width + column, is_inside(place)
