"""One training step. The host only queues it: nothing here waits for the device."""

from collections.abc import Callable

import torch
from torch import nn

from .batches import Batch, Tensors
from .prompts import Prompts
from .state import State

Work = Callable[[Tensors], Tensors]


class Step:
    """`model` is the state's, or a wrapper of it. Without `prompts`, it calls its own encoder."""

    def __init__(self, state: State, model: nn.Module, loss: nn.Module, prompts: Prompts | None, bf16: bool) -> None:
        self.state, self.model, self.loss, self.prompts, self.bf16 = state, model, loss, prompts, bf16

    def casting(self) -> torch.autocast:
        return torch.autocast(self.state.device.type, torch.bfloat16, enabled=self.bf16)

    def begin(self, batch: Batch) -> Tensors:
        """The part that differs from step to step. Returns the inputs of `work`."""
        self.state.begin_step()
        inputs = {name: x.to(self.state.device, non_blocking=True) for name, x in batch.tensors.items()}
        if self.prompts is not None and "is_whole" in inputs:
            with self.casting():
                inputs["parts"] = self.prompts.parts_of_wholes(batch.wholes, inputs["order"])
        return inputs

    def work(self, inputs: Tensors) -> Tensors:
        """The part that a CUDA graph can hold. Returns the terms of the loss, and `skipped` as 0 or 1."""
        with self.casting():
            tokens = None if self.prompts is None else self.prompts(inputs)
            losses = self.loss(self.model(inputs["low"], tokens), inputs["target"])
        # A loss that is not finite makes every gradient NaN, so that all processes skip the step together.
        losses["total"].backward(1 + 0 * losses["total"].detach())
        return {name: x.detach().float() for name, x in (losses | {"skipped": self.state.advance()}).items()}
