"""Gives a registered op its backward, itself a registered op, so that torch.compile traces neither."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Grads = Sequence[Tensor | None]
Backward = Callable[[Tensor, Sequence[Tensor], Sequence[Any], Sequence[bool]], Grads]


def new_grad(index: int, tensor: Tensor) -> Tensor:
    """The usual layout of gradients: channels-last for the first input, a map, and contiguous for the weights."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format if index else torch.channels_last)


def backward_of(
    op: torch.library.CustomOpDef,
    name: str,
    *,
    addend: int | None = None,
    fake_grad: Callable[[int, Tensor], Tensor] = new_grad,
) -> Callable[[Backward], Backward]:
    """Decorates `backward(grad, saved, options, needs)`, which returns a gradient, or None, for each of `needs`.

    `op` takes tensors and then scalar options. It returns its result and then any extras for backward. `saved` is the
    input tensors followed by those extras. Input number `addend` is only added to the result: it is left out of
    `saved` and `needs`, and its gradient is `grad` itself.
    """

    def decorate(backward: Backward) -> Backward:
        def run(grad: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
            return [g for g in backward(grad, saved, options, needs) if g is not None]

        def fake(grad: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
            return [fake_grad(index, saved[index]) for index, need in enumerate(needs) if need]

        def refuse(ctx: Any, *grads: Any) -> None:
            raise NotImplementedError(f"{name} has no second derivative on Triton; run it under backend('torch')")

        schema = "(Tensor grad, Tensor[] saved, Scalar[] options, bool[] needs) -> Tensor[]"
        backward_op = torch.library.custom_op(f"pixie_fast::{name}_backward", run, mutates_args=(), schema=schema)
        backward_op.register_fake(fake)
        backward_op.register_autograd(refuse)

        def save(ctx: Any, inputs: Sequence[Any], output: Tensor | Sequence[Tensor]) -> None:
            extras = () if isinstance(output, Tensor) else output[1:]
            ctx.kept = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and i != addend]
            ctx.options = [x for x in inputs if not isinstance(x, Tensor)]
            ctx.mark_non_differentiable(*extras)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*(inputs[i] for i in ctx.kept), *extras)

        def differentiate(ctx: Any, grad: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
            grads = {} if addend is None else {addend: grad}
            needed = [i for i in ctx.kept if ctx.needs_input_grad[i]]
            if needed and grad is not None:
                results = backward_op(grad, list(ctx.saved_tensors), ctx.options, [i in needed for i in ctx.kept])
                grads.update(zip(needed, results, strict=True))
            return tuple(grads.get(i) for i in range(len(ctx.needs_input_grad)))

        op.register_autograd(differentiate, setup_context=save)
        return backward

    return decorate
