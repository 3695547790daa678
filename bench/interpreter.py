"""Makes Triton's interpreter a fair judge of kernels. This hooks private API; it works on Triton 3.6 to 3.8.

Left alone, the interpreter computes on the raw bits of bf16, truncates casts to it, ignores TF32, reads out of
bounds, wraps integers silently, and gives zero for a masked load without `other`. Set TRITON_INTERPRET=1 before
Triton is imported, then call `install`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from . import shortcuts

Builder, Handle, Executor = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter.GridExecutor


@dataclass
class State:
    """The running launch."""

    kernel: str = ""
    extents: list[tuple[int, int]] = field(default_factory=list)
    furthest_element: int = 0
    last_only: bool = False


state = State()


@contextmanager
def last_program() -> Iterator[State]:
    """Runs only the last program of a launch, and only the first and last trips of its long loops."""
    state.furthest_element, state.last_only = 0, True
    try:
        yield state
    finally:
        state.last_only = False


def trips(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """Stands in for `range` in kernels. As on a GPU, the index is an int32 tensor, so it can overflow."""
    indices: Sequence[int] = range(*bounds)
    if state.last_only and len(indices) > 2:
        indices = (indices[0], indices[-1])
    return map(interpreter._implicit_cvt, indices)


def widen(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def to_bfloat16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def cast(original: Any, builder: Any, source: Any, target: Any) -> Any:
    return to_bfloat16(widen(source).data) if target.scalar == tl.bfloat16 else original(builder, widen(source), target)


def binary(original: Any, builder: Any, a: Any, b: Any, operation: Any) -> Any:
    if a.dtype.scalar == tl.bfloat16:
        result = operation(widen(a).data, widen(b).data)
        return Handle(result, tl.int1) if result.dtype == bool else to_bfloat16(result)
    result = original(builder, a, b, operation)
    wraps = a.data.dtype == np.int32 and operation in (np.add, np.subtract, np.multiply)
    if wraps and (result.data != operation(a.data.astype(np.int64), b.data)).any():
        raise OverflowError(f"int32 overflow in {state.kernel}")
    return result


def dot(original: Any, builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":  # tensor cores ignore the low 13 bits
        a, b = (Handle((x.data.view(np.int32) & -0x2000).view(np.float32), tl.float32) for x in (a, b))
    return original(builder, widen(a), widen(b), total, precision, *rest)


def check_access(kind: str, pointers: Any, mask: Any) -> None:
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        size = pointers.get_element_ty().primitive_bitwidth // 8
        low, high = int(addresses.min()), int(addresses.max()) + size
        start = next((start for start, end in state.extents if start <= low and high <= end), None)
        if start is None:
            raise IndexError(f"out-of-bounds {kind} in {state.kernel}")
        state.furthest_element = max(state.furthest_element, (high - start) // size)


def load(original: Any, builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
    check_access("load", pointers, mask)
    if other is None and not mask.data.all():
        raise ValueError(f"masked load without `other` in {state.kernel}")
    return original(builder, pointers, mask, other, *rest)


def store(original: Any, builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    check_access("store", pointers, mask)
    return original(builder, pointers, value, mask, *rest)


def atomic(original: Any, *args: Any) -> None:
    raise AssertionError(f"{state.kernel} uses an atomic, so it would not repeat bit for bit")


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def execute(original: Any, executor: Any, *args: Any, **settings: Any) -> None:
    """Runs a launch, as `GridExecutor` does for tensors that are already on the CPU."""
    builder, grid = interpreter.interpreter_builder, (*executor.grid, 1, 1)[:3]
    state.kernel = executor.fn.__name__
    state.extents = [extent(x) for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.numel()]
    values = dict(zip(executor.arg_names, args, strict=False)) | settings
    arguments = {
        name: values[name] if name in executor.constexprs else interpreter._implicit_cvt(values[name])
        for name in executor.arg_names
    }
    interpreter._patch_lang(executor.fn)
    builder.set_grid_dim(*grid)
    programs = [tuple(size - 1 for size in grid)] if state.last_only else np.ndindex(*grid)
    with np.errstate(all="ignore"):
        for builder.grid_idx in programs:
            executor.fn(**arguments)


@functools.cache
def install() -> None:
    hooks: list[tuple[type, str, Callable[..., Any]]] = [
        (Builder, "cast_impl", cast),
        (Builder, "binary_op", binary),
        (Builder, "create_dot", dot),
        (Builder, "create_masked_load", load),
        (Builder, "create_masked_store", store),
        (Builder, "create_atomic_rmw", atomic),
        (Executor, "__call__", execute),
    ]
    for owner, name, hook in hooks:
        setattr(owner, name, wrap(hook, getattr(owner, name)))
    Builder.get_bf16 = lambda builder, value: to_bfloat16([value])

    # `binary` checks for overflow at a fraction of the cost.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # Triton would patch its language anew on every call of a helper, which takes most of the interpreter's time.
    interpreter._patch_lang(execute)
    scope = interpreter._patch_lang(tl.zeros.fn)
    scope.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))  # 3.6 fails on numpy 2.4 without this
    scope.set_attr(tl, "range", trips)
    shortcuts.install(scope)
    interpreter._patch_lang = lambda function: function.__globals__.setdefault("range", trips)


def wrap(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)
