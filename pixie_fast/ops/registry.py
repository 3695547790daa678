"""Registers a pair of launchers as an op and its backward, which torch.compile sees as two opaque calls."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..precision import autocast

Tensors = Sequence[Tensor]
Grads = Sequence[Tensor | None]


class Op:
    """Subclass this, with `name=`, to register `pixie_fast::name` and `pixie_fast::name_backward`.

    `Subclass.call(inputs, options)` takes a list of tensors and a list of numbers, and returns a list: the result,
    then any extras for backward. The methods import their kernels when called, so this package loads without Triton.
    """

    call: ClassVar[Any]
    maps: ClassVar[int] = 1  # how many of the inputs are maps; the rest are weights
    addend: ClassVar[int | None] = None  # an input that is only added to the result: not saved, and not in `needs`

    @staticmethod
    def forward(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        raise NotImplementedError

    @staticmethod
    def fake(inputs: Tensors, options: Sequence[Any]) -> Tensors:
        """Uninitialised tensors with the shapes, strides and dtypes that `forward` returns."""
        return [torch.empty_like(inputs[0], memory_format=torch.channels_last)]

    @staticmethod
    def backward(grad: Tensor, saved: Tensors, options: Sequence[Any], needs: Sequence[bool]) -> Grads:
        """`saved` is the inputs, then the extras. Returns a gradient for each input, or None where `needs` is off."""
        raise NotImplementedError

    @classmethod
    def fake_grad(cls, index: int, x: Tensor) -> Tensor:
        return torch.empty_like(x, memory_format=torch.channels_last if index < cls.maps else torch.contiguous_format)

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.call = register(cls, name)


def define(name: str, arguments: str, run: Callable[..., Tensors], fake: Callable[..., Tensors]) -> Any:
    schema = f"({arguments}) -> Tensor[]"
    op = torch.library.custom_op(f"pixie_fast::{name}", lambda *args: list(run(*args)), mutates_args=(), schema=schema)
    op.register_fake(lambda *args: list(fake(*args)))
    return op


def register(op: type[Op], name: str) -> Any:
    forward = define(name, "Tensor[] inputs, Scalar[] options", op.forward, op.fake)
    backward = define(
        f"{name}_backward",
        "Tensor grad, Tensor[] saved, Scalar[] options, bool[] needs",
        lambda *args: [grad for grad in op.backward(*args) if grad is not None],
        lambda grad, saved, options, needs: [op.fake_grad(i, saved[i]) for i, need in enumerate(needs) if need],
    )

    def save(ctx: Any, inputs: tuple[Tensors, Sequence[Any]], output: Tensors) -> None:
        tensors, ctx.options = inputs
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x for i, x in enumerate(tensors) if i != op.addend), *output[1:])

    def differentiate(ctx: Any, grads: Grads) -> tuple[Grads, Any]:
        needs = [need and grads[0] is not None for i, need in enumerate(ctx.needs_input_grad[0]) if i != op.addend]
        found = iter(backward(grads[0], list(ctx.saved_tensors), ctx.options, needs) if any(needs) else ())
        results = [next(found) if need else None for need in needs]
        if op.addend is not None:
            results.insert(op.addend, grads[0])
        return results, None if ctx.options else []

    def refuse(ctx: Any, grads: Grads) -> None:
        raise NotImplementedError(f"{name} has no second derivative; run it uncompiled, under backend('torch')")

    forward.register_autograd(differentiate, setup_context=save)
    backward.register_autograd(refuse)
    return forward


def autocast_matrices(weights: Tensors) -> list[Tensor]:
    """Casts the 1 x 1 convolutions' weights. Kernels read the small ones in any dtype, which saves a launch each."""
    return [autocast(w) if w.dim() == 4 and w.shape[2] == 1 else w for w in weights]
