"""`@triton.jit` arithmetic in the dtype of its tiles: fp32, or on NVIDIA GPUs two 16-bit values to an instruction.

Packed values take half the instructions and half the registers, but every step rounds, not only the last.
Triton's own 16-bit operators unpack and repack every value, so these are PTX. Where an instruction does not exist, and
in the interpreter, the same result comes from fp32.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .tiles import widen

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def is_native(name: str, dtype: tl.dtype) -> bool:
    late = dtype == tl.bfloat16 and name in ("add.rn", "mul.rn", "ex2.approx")
    return dtype != tl.float32 and not INTERPRETED.value and cuda_capability_geq(9 if late else 8)


@triton.constexpr_function
def instruction(name: str, dtype: tl.dtype, operands: str) -> str:
    kind = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
    flush = ".ftz" if name == "ex2.approx" and dtype == tl.bfloat16 else ""
    return f"{name}{flush}.{kind}{'.f32' if name == 'cvt.rn' else ''} $0, {operands};"


@triton.jit
def unary(NAME: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction(NAME, x.dtype, "$1"), "=r,r", [x], x.dtype, True, 2)


@triton.jit
def binary(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction(NAME, a.dtype, "$1, $2"), "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def working(x: tl.tensor, DTYPE: tl.constexpr, PACKED: tl.constexpr) -> tl.tensor:
    """`x` in the dtype that a kernel computes in: `DTYPE` if packed, and else fp32."""
    if PACKED:
        return x.to(DTYPE)
    else:
        return widen(x)


@triton.jit
def narrow(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """An fp32 tile in the dtype of `like`."""
    if is_native("cvt.rn", like.dtype):
        asm: tl.constexpr = instruction("cvt.rn", like.dtype, "$2, $1")  # the high half comes first
        return tl.inline_asm_elementwise(asm, "=r,r,r", [x], like.dtype, True, 2)
    else:
        return x.to(like.dtype)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if is_native("fma.rn", a.dtype):
        asm: tl.constexpr = instruction("fma.rn", a.dtype, "$1, $2, $3")
        return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        return (widen(a) * widen(b) + widen(c)).to(a.dtype)


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if is_native("add.rn", a.dtype):
        return binary("add.rn", a, b)
    else:
        return multiply_add(a, tl.full(a.shape, 1.0, a.dtype), b)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if is_native("mul.rn", a.dtype):
        return binary("mul.rn", a, b)
    elif a.dtype == tl.float32:
        return a * b
    else:
        return multiply_add(a, b, tl.zeros_like(a))


@triton.jit
def ones_where(mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A factor that masks: a packed multiplication is cheaper than a selection."""
    return tl.where(mask, tl.full((), 1.0, like.dtype), tl.full((), 0.0, like.dtype))


@triton.jit
def parts(x: tl.tensor) -> tl.tuple:
    """`-|x|` and `max(x, 0)`. In fp16 the first is free, as a modifier of the instructions that read it."""
    if not is_native("max", x.dtype):
        return (-tl.abs(widen(x))).to(x.dtype), tl.maximum(widen(x), 0.0).to(x.dtype)
    elif x.dtype == tl.float16:
        return unary("neg", unary("abs", x)), binary("max", x, tl.zeros_like(x))
    else:
        negative = tl.inline_asm_elementwise("or.b32 $0, $1, 0x80008000;", "=r,r", [x], x.dtype, True, 2)
        return negative, binary("max", x, tl.zeros_like(x))


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    if is_native("ex2.approx", x.dtype):
        return unary("ex2.approx", x)
    else:
        return narrow(tl.exp2(widen(x)), x)


@triton.jit
def as_words(x: tl.tensor) -> tl.tensor:
    """A tile as a loop should carry it. Otherwise the compiler gives each 16-bit value a register of its own."""
    if is_native("mov", x.dtype):
        low, high = tl.split(tl.reshape(x.to(tl.int16, bitcast=True), (x.shape[0], x.shape[1] // 2, 2)))
        return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)
    else:
        return x


@triton.jit
def from_words(words: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The inverse of `as_words`, for a tile in the dtype of `like`."""
    if is_native("mov", like.dtype):
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), True, 1
        )
        return tl.reshape(tl.join(low, high), (words.shape[0], 2 * words.shape[1])).to(like.dtype, bitcast=True)
    else:
        return words


@triton.jit
def pair_sums(x: tl.tensor) -> tl.tensor:
    """Neighbouring columns added in fp32: half as many."""
    low, high = tl.split(tl.reshape(widen(x), (x.shape[0], x.shape[1] // 2, 2)))
    return low + high


@triton.jit
def is_positive(positive: tl.tensor) -> tl.tensor:
    """From `max(x, 0)`: 1 where x is clearly above zero, and 0 where it is not above."""
    steep, one = multiply(positive, tl.full(positive.shape, 16384.0, positive.dtype)), tl.full((), 1.0, positive.dtype)
    if is_native("min", positive.dtype):
        return binary("min", steep, one)
    else:
        return tl.minimum(widen(steep), 1.0).to(positive.dtype)


@triton.jit
def awaited(total: tl.tensor) -> tl.tensor:
    """A dot's sum, finished. If one is left running while registers change, ptxas makes every dot of the loop wait."""
    if is_native("mov", tl.float16):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    else:
        return total


@triton.jit
def in_one_register(a: tl.tensor, b: tl.tensor, zero: tl.tensor) -> tl.tuple:
    """`a` and `b`, as halves of the same registers. The compiler must not know that `zero` is, or it parts them."""
    if is_native("mov", a.dtype):
        asm: tl.constexpr = "{.reg .b32 w; mov.b32 w, {$2, $3}; xor.b32 w, w, $4; mov.b32 {$0, $1}, w;}"
        halves = [a.to(tl.int16, bitcast=True), b.to(tl.int16, bitcast=True), zero]
        low, high = tl.inline_asm_elementwise(asm, "=h,=h,h,h,r", halves, (tl.int16, tl.int16), True, 1)
        return low.to(a.dtype, bitcast=True), high.to(a.dtype, bitcast=True)
    else:
        return a, b
