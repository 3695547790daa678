"""Spares Triton's interpreter from working out the same types again for every operation, which is most of its time."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

PLAIN = {"int1": np.bool_, "int32": np.int32, "int64": np.int64, "fp32": np.float32}
OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "lt": np.less,
    "ge": np.greater_equal,
    "and": np.logical_and,
}


def remembered(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    results: dict[Hashable, Any] = {}

    def call(*arguments: Any) -> Any:
        if (name := key(*arguments)) not in results:
            results[name] = function(*arguments)
        return results[name]

    return call


def attributes(kind: Any) -> Callable[..., dict[str, Any]]:
    """A function that gives what the present `kind.__init__` sets."""
    initialise = kind.__init__

    def build(*arguments: Any) -> dict[str, Any]:
        initialise(made := object.__new__(kind), *arguments)
        return vars(made)

    return build


def operator(operation: Any, original: Any) -> Callable[..., Any]:
    """Numpy's own, for plain numbers of one dtype. Any other operands, and an overflow, are left to `original`."""

    def call(a: Any, b: Any, **options: Any) -> Any:
        x, is_tensor = a.handle.data, type(b) is tl.tensor
        y = b.handle.data if is_tensor else b.value if type(b) is tl.constexpr else b
        if is_tensor:
            alike = b.dtype.name == a.dtype.name and y.dtype == x.dtype
        else:
            alike = (type(y) is int and abs(y) < 1 << 31) or (type(y) is float and x.dtype == np.float32)
        if (
            not alike
            or PLAIN.get(a.dtype.name) is not x.dtype.type
            or (x.dtype == bool) != (operation is np.logical_and)
        ):
            return original(a, b, **options)
        data = operation(x, y)
        if data.dtype == np.int32 and (data != operation(x.astype(np.int64), y)).any():
            return original(a, b, **options)
        scalar = tl.int1 if data.dtype == bool else a.dtype
        is_block = a.type.is_block() or (is_tensor and b.type.is_block())
        return tl.tensor(
            interpreter.TensorHandle(data, scalar), tl.block_type(scalar, [*data.shape]) if is_block else scalar
        )

    return call


def install(scope: Any) -> None:
    of_block = remembered(attributes(tl.block_type), lambda element, shape: (element.name, *map(int, shape)))
    of_tensor = remembered(functools.partial(attributes(tl.tensor), None), lambda kind: kind.name)
    tl.block_type.__init__ = lambda self, element_ty, shape: self.__dict__.update(of_block(element_ty, shape))
    tl.tensor.__init__ = lambda self, handle, type: self.__dict__.update(of_tensor(type), handle=handle)
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda kind: kind.name)
    for name, operation in OPERATORS.items():
        scope.set_attr(tl.tensor, f"__{name}__", operator(operation, getattr(tl.tensor, f"__{name}__")))
