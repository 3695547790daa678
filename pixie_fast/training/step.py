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
        # DDP regroups the gradients after its first backward, which changes the order of a sum over three processes.
        self.needs_rehearsal = isinstance(model, nn.parallel.DistributedDataParallel)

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

    def backward(self, inputs: Tensors) -> Tensors:
        with self.casting():
            tokens = None if self.prompts is None else self.prompts(inputs)
            losses: Tensors = self.loss(self.model(inputs["low"], tokens), inputs["target"])
        # A loss that is not finite makes every gradient NaN, so that all processes skip the step together.
        losses["total"].backward(1 + 0 * losses["total"].detach())
        return losses

    def work(self, inputs: Tensors) -> Tensors:
        """The part that a CUDA graph can hold. Returns the terms of the loss, and `skipped` as 0 or 1."""
        if self.needs_rehearsal:
            self.backward(inputs)
            self.state.model.zero_grad()
            self.needs_rehearsal = False
        losses = self.backward(inputs)
        return {name: x.detach().float() for name, x in (losses | {"skipped": self.state.advance()}).items()}
