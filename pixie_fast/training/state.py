"""What changes during a run: the weights, the optimizers' moments, the averaged weights and the counters."""

import copy
import math

import torch
from torch import Tensor

from ..model import PixIE
from .optimizers import Optimizers
from .recipe import Recipe


class State:
    def __init__(self, model: PixIE, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.published = copy.deepcopy(model).requires_grad_(False) if recipe.ema else model
        self.optimizers = Optimizers(model, recipe)
        self.step, self.best_psnr = torch.tensor(0), torch.tensor(-math.inf)  # these two are on the host
        self.owes_validation = False  # this step's was cut short
        self.first_psnr: float | None = None  # of the weights that the run started from
        self.device = self.optimizers.device
        self.rate, self.decay = (torch.zeros((), device=self.device) for _ in range(2))

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, under their names in a checkpoint."""
        result = {"step": self.step, "best_psnr": self.best_psnr, **self.optimizers.tensors()}
        result |= {f"model.{name}": x.detach() for name, x in self.model.named_parameters()}
        if self.published is not self.model:
            result |= {f"ema.{name}": x.detach() for name, x in self.published.named_parameters()}
        return result

    def is_finite(self) -> bool:
        stored = [x for x in self.tensors().values() if x is not self.step and x is not self.best_psnr]
        return bool(torch.stack([x.isfinite().all() for x in stored]).all())

    def begin_step(self) -> None:
        """Counts a step, and puts its learning rate and its average's decay where `advance` reads them."""
        step = int(self.step)
        self.rate.fill_(self.recipe.learning_rate(step))
        self.decay.fill_(min(self.recipe.ema, step / (step + 10)))  # a young average forgets the first weights
        self.step += 1

    @torch.no_grad()
    def advance(self) -> Tensor:
        """Moves along the gradients, unless they are not finite. Returns whether it skipped, still on the device."""
        parameters: list[Tensor] = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
        skip = ~norm.isfinite()
        if self.recipe.clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.recipe.clip, norm)
        self.optimizers.step(self.rate, skip)
        if self.published is not self.model:  # torch's own average would read the decay on the host
            averages: list[Tensor] = list(self.published.parameters())
            gaps = torch._foreach_sub(parameters, averages)
            torch._foreach_mul_(gaps, (1 - self.decay).masked_fill(skip, 0))
            torch._foreach_add_(averages, gaps)
        self.model.zero_grad()
        return skip
