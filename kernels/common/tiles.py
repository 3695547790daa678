"""`@triton.jit` pieces that all kernels share: tile loads and stores, and the dot."""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    base: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr = 0,
) -> tl.tensor:
    """`[rows, columns]` of a matrix with `COLUMNS` columns, zero outside it. Rows are dense, or `PITCH` apart."""
    pointers = base + rows.to(tl.int64)[:, None] * (PITCH if PITCH else COLUMNS) + columns[None, :]
    return tl.load(pointers, mask=row_mask[:, None] & (columns < COLUMNS)[None, :], other=0.0)


@triton.jit
def store_tile(
    tile: tl.tensor,
    base: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr = 0,
) -> None:
    """The inverse of `load_tile`. It rounds to the matrix's dtype."""
    pointers = base + rows.to(tl.int64)[:, None] * (PITCH if PITCH else COLUMNS) + columns[None, :]
    tl.store(pointers, tile, mask=row_mask[:, None] & (columns < COLUMNS)[None, :])


@triton.jit
def load_pixels(
    base: tl.tensor, pixels: tl.tuple, columns: tl.tensor, COLUMNS: tl.constexpr, PITCH: tl.constexpr = 0
) -> tl.tensor:
    """`load_tile` of a map, where `pixels` is (an int64 origin, offsets from it, which of them exist).

    A loop then moves only the scalar origin, and the offsets' 64-bit arithmetic is done once.
    """
    return load_tile(base + pixels[0] * (PITCH if PITCH else COLUMNS), pixels[1], pixels[2], columns, COLUMNS, PITCH)


@triton.jit
def store_pixels(
    tile: tl.tensor,
    base: tl.tensor,
    pixels: tl.tuple,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr = 0,
) -> None:
    store_tile(tile, base + pixels[0] * (PITCH if PITCH else COLUMNS), pixels[1], pixels[2], columns, COLUMNS, PITCH)


@triton.jit
def load_vector(base: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Entries of a vector as a row `[1, index]`, in fp32; zero past its end."""
    return tl.load(base + index, mask=index < SIZE, other=0.0).to(tl.float32)[None, :]


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x.to(tl.float32)`. As a shift, a bf16 in the high half of a register takes one instruction, not two."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def store_result(
    total: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: tl.tuple,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Stores an fp32 tile, plus a vector and a map that may each be None."""
    if bias is not None:
        total += load_vector(bias, channel, CHANNELS)
    if residual is not None:
        total += widen(load_pixels(residual, pixels, channel, CHANNELS))
    store_pixels(total, out, pixels, channel, CHANNELS)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, and that bias adds up along a chain of dots. Adding to the bits would lose NaNs."""
    power_of_two = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    return ((x + power_of_two * 0.00048828125).to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, multiplied in the dtype of `b` and summed in fp32. `total` may be None."""
    a = a.to(b.dtype)
    if b.dtype == tl.float32:
        if PRECISION == "tf32":
            a = round_to_tf32(a)
            b = round_to_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies += (x,)
    return copies


@triton.jit
def side_by_side(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Two tiles as one of twice the width. In registers this is only a renaming."""
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The inverse of `side_by_side`."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def by_columns(tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile in at most eight parts of `COLUMNS` each. If a thread holds some of each, it only renames registers."""
    parts = (tile,)
    for _ in tl.static_range(3):
        if parts[0].shape[1] > COLUMNS:
            finer: tl.tuple = ()
            for k in tl.static_range(len(parts)):
                finer += halves(parts[k])
            parts = finer
    return parts
