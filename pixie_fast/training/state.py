"""What changes during a run: the weights, the optimizers' moments, the averaged weights and the counters."""

import copy
import math

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..model import PixIE
from .optimizers import Optimizers
from .recipe import Recipe


class State:
    def __init__(self, model: PixIE, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.published = copy.deepcopy(model).requires_grad_(False) if recipe.ema else model
        self.optimizers = Optimizers(model, recipe)
        self.step, self.best_psnr = torch.tensor(0), torch.tensor(-math.inf)

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, under their names in a checkpoint."""
        result = {"step": self.step, "best_psnr": self.best_psnr, **self.optimizers.tensors()}
        result |= {f"model.{name}": x.detach() for name, x in self.model.named_parameters()}
        if self.published is not self.model:
            result |= {f"ema.{name}": x.detach() for name, x in self.published.named_parameters()}
        return result

    def is_finite(self) -> bool:
        return all(x.isfinite().all() for name, x in self.tensors().items() if name != "best_psnr")

    def advance(self) -> bool:
        """Takes a step along the gradients, unless they are not finite. Returns whether it did."""
        parameters, step = list(self.model.parameters()), int(self.step)
        norm = torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
        if finite := bool(norm.isfinite()):
            if self.recipe.clip:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.recipe.clip, norm)
            self.optimizers.step(self.recipe.learning_rate(step))
            if self.published is not self.model:  # a young average is short, so that it forgets the first weights
                decay = min(self.recipe.ema, step / (step + 10))
                get_ema_multi_avg_fn(decay)(list(self.published.parameters()), parameters, None)
        self.model.zero_grad()
        self.step += 1
        return finite
