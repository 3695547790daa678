"""What changes during a run: the weights, Adam's moments, the averaged weights and the counters."""

import copy
import math

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..model import PixIE
from .recipe import Recipe


class State:
    def __init__(self, model: PixIE, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.published = copy.deepcopy(model).requires_grad_(False) if recipe.ema else model
        self.optimizer = torch.optim.Adam(model.parameters(), recipe.lr, fused=True)
        for x in model.parameters():  # now, not at the first step, so that there is always the same to store
            moments = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
            self.optimizer.state[x] = {"step": torch.zeros((), device=x.device), **moments}
        self.step, self.best_psnr = torch.tensor(0), torch.tensor(-math.inf)

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, under their names in a checkpoint."""
        result = {"step": self.step, "best_psnr": self.best_psnr}
        for name, x in self.model.named_parameters():
            result[f"model.{name}"] = x.detach()
            result |= {f"adam.{name}.{key}": value for key, value in self.optimizer.state[x].items()}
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
            self.optimizer.param_groups[0]["lr"] = self.recipe.learning_rate(step)
            self.optimizer.step()
            if self.published is not self.model:  # a young average is short, so that it forgets the first weights
                decay = min(self.recipe.ema, step / (step + 10))
                get_ema_multi_avg_fn(decay)(list(self.published.parameters()), parameters, None)
        self.optimizer.zero_grad()
        self.step += 1
        return finite
