"""What the ops' `torch.library` registrations share.

Ops import their kernels when called, so that the package loads without Triton. A schema cannot return None, so a
backward op takes `needs`, one flag for each input, and returns only the gradients whose flag is on.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.layout import new_map
from ..core.private import needs_dispatcher

Grads = tuple[Tensor | None, ...]


def custom_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    """`torch.library.custom_op`, for `call`. Until it gets a derivative, it is taken for a backward op."""

    def refuse(ctx: Any, grads: Grads) -> None:
        op = name.removesuffix("_backward")
        raise NotImplementedError(f"{op} has no second derivative; run it uncompiled, under backend('torch')")

    def register(function: Callable[..., Any]) -> Any:
        op: Any = torch.library.custom_op(f"pixie_fast::{name}", function, mutates_args=())
        op.register_autograd(refuse)
        op.function = function
        return op

    return register


def call(op: Any, *arguments: Any) -> Any:
    """The dispatcher takes longer than a launch, so a call that nothing has to see goes round it."""
    if torch.compiler.is_dynamo_compiling() or needs_dispatcher(arguments):
        return op(*arguments)
    return op.function(*arguments)


def save_all(ctx: Any, inputs: Sequence[Any], output: Tensor | tuple[Tensor, ...]) -> None:
    """Saves the inputs, then the outputs after the first, which only backward reads. A last number is `ctx.option`."""
    extras = output[1:] if isinstance(output, tuple) else ()
    if inputs[-1] is not None and not isinstance(inputs[-1], Tensor):
        *inputs, ctx.option = inputs
    ctx.mark_non_differentiable(*extras)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *extras)


def gradients(backward: Any, needs: Sequence[bool], grad: Tensor | None, *arguments: Any) -> Grads:
    """Calls a backward op, and puts None where `needs` is off."""
    if grad is None or not any(needs):
        return (None,) * len(needs)
    found = iter(call(backward, grad, *arguments, list(needs)))
    return tuple([next(found) if need else None for need in needs])


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def finished(grads: Grads, weights: Sequence[Tensor]) -> list[Tensor]:
    """What a backward op returns, from the gradients of its maps and the partial sums for its `weights`."""
    from ..kernels.common.partial_sums import summed

    return present(summed(grads, weights))


def new_grads(maps: Sequence[Any], weights: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    """What a backward op returns, uninitialised: channels-last for maps, and contiguous for weights."""
    wanted = [(k, x) for k, (x, need) in enumerate(zip((*maps, *weights), needs, strict=True)) if need]
    return [new_map(x) if k < len(maps) else x.new_empty(x.shape) for k, x in wanted]
