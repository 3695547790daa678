"""Which rule moves which parameter, and how fast."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.devices import has_bf16
from .recipe import Recipe

# SCC and `up` have their own weights for each position in a patch. Noise that sets those apart shows as a grid.
PATCH_LAYERS = re.compile(r"blocks\.\d+\.attn\.|\.up\.")
# The layers that touch RGB, and the prompt's path, which Muon fits to the size of the crops.
NOT_FOR_MUON = re.compile(r"stem|fusion\.conv2|prompt|modulation")


class WithoutEmulation(TorchFunctionMode):
    """torch's Muon rounds to bf16 to multiply faster. Where the hardware lacks it, this keeps fp32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.bfloat16 and not has_bf16(args[0].device):
            return args[0].clone()  # Muon scales the result in place
        return func(*args, **(kwargs or {}))


class Optimizers:
    """Adam, and if the recipe says so, Muon for the hidden dense convolutions."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.parameters = dict(model.named_parameters())
        patch = [name for name in self.parameters if PATCH_LAYERS.search(name)]
        self.matrices = {  # Muon takes two dimensions only, so it moves these views
            name: x.detach().view(len(x), -1)
            for name, x in self.parameters.items()
            if recipe.muon and x.ndim == 4 and x.shape[1] > 1 and name not in patch and not NOT_FOR_MUON.search(name)
        }
        rest = [name for name in self.parameters if name not in patch and name not in self.matrices]
        groups = [
            {"params": [self.parameters[name] for name in names], "share": share}
            for names, share in ((rest, 1.0), (patch, recipe.patch_lr))
        ]
        self.adam = torch.optim.Adam(groups, fused=True)
        self.muon = torch.optim.Muon(
            [{"params": list(self.matrices.values()), "share": 1.0}], weight_decay=0, adjust_lr_fn="match_rms_adamw"
        )
        for name, x in self.parameters.items():  # now, not at the first step, so that there is always the same to store
            if (matrix := self.matrices.get(name)) is not None:
                self.muon.state[matrix] = {"momentum_buffer": torch.zeros_like(matrix)}
            else:
                moments = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
                self.adam.state[x] = {"step": torch.zeros((), device=x.device), **moments}

    def tensors(self) -> dict[str, Tensor]:
        """The live moments, under their names in a checkpoint."""
        rules: dict[str, Any] = {"adam": (self.adam, self.parameters), "muon": (self.muon, self.matrices)}
        return {
            f"{rule}.{name}.{key}": value
            for rule, (optimizer, tensors) in rules.items()
            for name, x in tensors.items()
            for key, value in optimizer.state.get(x, {}).items()
        }

    def step(self, learning_rate: float) -> None:
        for name, matrix in self.matrices.items():
            gradient = self.parameters[name].grad
            matrix.grad = None if gradient is None else gradient.reshape(matrix.shape)
        for group in (*self.adam.param_groups, *self.muon.param_groups):
            group["lr"] = learning_rate * group["share"]
        self.adam.step()
        with WithoutEmulation():
            self.muon.step()
