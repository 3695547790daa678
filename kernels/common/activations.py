"""`@triton.jit` pieces for the norms and GELU, each beside its gradient. Tiles are `[pixels, channels]` in fp32."""

import triton
import triton.language as tl

from .packed import exp2, is_positive, multiply, multiply_add, parts

# The coefficients of t, t^2, ... in `normal_tail`.
COARSE_TAIL = tl.constexpr((-1.1414166819, -0.4871427963, -0.0280665723))
FINE_TAIL = tl.constexpr((-1.1510269288, -0.4594924002, -0.0522697953, 0.0072552183, -0.0004967986))


@triton.jit
def rms_normalise(x: tl.tensor, eps: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """RMSNorm of a tile that is zero past `CHANNELS`, and the factor `[pixels, 1]` that it applied."""
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) * (1.0 / CHANNELS) + eps)[:, None]
    return x * inverse_rms, inverse_rms


@triton.jit
def rms_normalise_grad(
    d_normed: tl.tensor, normed: tl.tensor, inverse_rms: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    return (d_normed - normed * (tl.sum(d_normed * normed, 1) * (1.0 / CHANNELS))[:, None]) * inverse_rms


@triton.jit
def normal_tail(t: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """P(N(0, 1) > t) for t >= 0, as 2 to a polynomial, and that polynomial's derivative.

    The minimax fits put GELU within 1e-4 for a result in bf16, and otherwise within 1e-6. That takes one
    special-function instruction, where `erf` takes tens of ordinary ones.
    """
    C: tl.constexpr = COARSE_TAIL if DTYPE == tl.bfloat16 else FINE_TAIL
    DEGREE: tl.constexpr = 3 if DTYPE == tl.bfloat16 else 5
    exponent = t * C[DEGREE - 1]
    slope = tl.full(t.shape, C[DEGREE - 1] * DEGREE, tl.float32)
    for k in tl.static_range(DEGREE - 2, -1, -1):
        exponent = (exponent + C[k]) * t
        slope = slope * t + C[k] * (k + 1)
    return tl.exp2(exponent - 1.0), slope


@triton.jit
def gelu(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """GELU and its derivative. The compiler drops whichever is not used."""
    t = tl.abs(x)
    tail, slope = normal_tail(t, DTYPE)
    below_zero = tail + (t * tail) * (slope * 0.6931471805599453)
    return tl.maximum(x, 0.0) - t * tail, tl.where(x > 0, 1.0 - below_zero, below_zero)


@triton.jit
def activate_with_slope(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """`gelu` in the dtype of `x`, for a result in `DTYPE`. Packed, its error is a tenth above rounding's."""
    if x.dtype == tl.float32:
        return gelu(x, DTYPE)
    else:
        minus_t, positive = parts(x)
        exponent = tl.full(x.shape, -COARSE_TAIL[2], x.dtype)
        exponent = multiply_add(exponent, minus_t, tl.full(x.shape, COARSE_TAIL[1], x.dtype))
        exponent = multiply_add(exponent, minus_t, tl.full(x.shape, -COARSE_TAIL[0], x.dtype))
        tail = exp2(multiply_add(exponent, minus_t, tl.full(x.shape, -1.0, x.dtype)))
        exponent = multiply(x, tl.full(x.shape, -0.7213475204, x.dtype))  # of the normal density
        density = exp2(multiply_add(exponent, x, tl.full(x.shape, -1.3257480647, x.dtype)))
        below_zero = multiply_add(minus_t, density, tail)
        mirror = multiply_add(below_zero, tl.full(x.shape, -2.0, x.dtype), tl.full(x.shape, 1.0, x.dtype))
        return multiply_add(minus_t, tail, positive), multiply_add(is_positive(positive), mirror, below_zero)


@triton.jit
def activate(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return activate_with_slope(x, DTYPE)[0]
