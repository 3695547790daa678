"""The frozen encoder's matrix products, as 1 x 1 convolutions in oneDNN, where MKL is slow."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.layout import as_map, as_pixels
from ..core.precision import without_autocast
from ..reference.model import autocast_dtype
from .layers import has_slow_products, pointwise
from .memory import hold_heap

LEAST_TOKENS = 512  # fewer do not repay oneDNN's copy of the keys; a linear layer needs half as many
SCORES = 1 << 22  # attention scores alive at once


def fast_products(image: Tensor) -> AbstractContextManager:
    """Holds for this thread, while the encoder runs on `image`."""
    if not image.is_cpu or image.dtype == torch.float64 or not has_slow_products():
        return nullcontext()
    return Products()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    pixels = x.reshape(1, 1, -1, x.shape[-1])
    return as_pixels(pointwise(as_map(pixels), weight[:, :, None, None], bias)).reshape(*x.shape[:-1], -1)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`[B, heads, N, D]` each. The scores are in fp32 whatever the dtype, as torch's are."""
    batch, heads, tokens, depth = q.shape
    out, rows = v.new_empty(batch, tokens, heads, v.shape[3]).transpose(1, 2), max(1, SCORES // k.shape[2])
    with without_autocast(q):
        for head in itertools.product(range(batch), range(heads)):
            keys, values = k[head].float().contiguous(), v[head].T.float().contiguous()
            for queries, place in zip((q[head].float() * depth**-0.5).split(rows), out[head].split(rows), strict=True):
                place.copy_(product(product(queries, keys).softmax(-1), values))
    return out


class Products(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            in_fp32 = (autocast_dtype(args[0]) or args[0].dtype) == torch.float32  # 16 bits go to oneDNN as they are
            if in_fp32 and args[0].shape[:-1].numel() >= LEAST_TOKENS // 2:
                return product(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            plain = len(args) == 3 and not any(isinstance(value, Tensor) or value for value in kwargs.values())
            if plain and args[0].shape[2] >= LEAST_TOKENS:
                hold_heap()
                return attention(*args)
        return func(*args, **kwargs)
