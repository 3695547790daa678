"""Which rule moves which parameter, and how fast. The device alone decides whether a step is taken."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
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


class Adam:
    """torch's fused Adam with its default settings. Its moments exist from the start, so a checkpoint has them."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        self.moments = {
            name: {"step": x.new_zeros(()), "exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
            for name, x in parameters.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        return {f"adam.{name}.{key}": x for name, moments in self.moments.items() for key, x in moments.items()}

    def step(self, rate: Tensor, skip: Tensor) -> None:
        grads = {name: x.grad for name, x in self.parameters.items() if x.grad is not None}
        steps, first, second = (
            [self.moments[name][key] for name in grads] for key in ("step", "exp_avg", "exp_avg_sq")
        )
        adam(
            [self.parameters[name] for name in grads], list(grads.values()), first, second, [], steps,
            fused=True, found_inf=skip.float(), lr=rate,
            beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip


class Muon:
    """torch's Muon can neither skip a step nor read a rate on the device, so it moves zeros at a rate of 1."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self.parameters, sizes = parameters, [x.numel() for x in parameters.values()]
        self.all_updates, self.all_momenta = (next(iter(parameters.values())).new_zeros(sum(sizes)) for _ in range(2))
        self.updates, self.momenta = (
            [part.view(len(x), -1) for part, x in zip(flat.split(sizes), parameters.values(), strict=True)]
            for flat in (self.all_updates, self.all_momenta)
        )
        self.rule = torch.optim.Muon(self.updates, lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
        for update, momentum in zip(self.updates, self.momenta, strict=True):
            self.rule.state[update] = {"momentum_buffer": momentum}

    def tensors(self) -> dict[str, Tensor]:
        return {f"muon.{name}.momentum_buffer": x for name, x in zip(self.parameters, self.momenta, strict=True)}

    def step(self, rate: Tensor, skip: Tensor) -> None:
        before, pairs = self.all_momenta.clone(), list(zip(self.parameters.values(), self.updates, strict=True))
        self.all_updates.zero_()
        for x, update in pairs:
            update.grad = None if x.grad is None else x.grad.reshape(update.shape)
        with WithoutEmulation():
            self.rule.step()
        for update in self.updates:
            update.grad = None
        self.all_momenta.copy_(torch.where(skip, before, self.all_momenta))
        self.all_updates.mul_(rate).masked_fill_(skip, 0)
        torch._foreach_add_([x for x, _ in pairs], [update.view(x.shape) for x, update in pairs])


class Optimizers:
    """Adam, and if the recipe says so, Muon for the hidden dense convolutions."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        parameters: dict[str, Tensor] = dict(model.named_parameters())
        patch = {name: x for name, x in parameters.items() if PATCH_LAYERS.search(name)}
        matrices = {
            name: x
            for name, x in parameters.items()
            if recipe.muon and x.ndim == 4 and x.shape[1] > 1 and name not in patch and not NOT_FOR_MUON.search(name)
        }
        rest = {name: x for name, x in parameters.items() if name not in patch and name not in matrices}
        groups: Any = (Adam, rest, 1.0), (Adam, patch, recipe.patch_lr), (Muon, matrices, 1.0)
        self.rules: list[tuple[Adam | Muon, float]] = [(rule(moved), share) for rule, moved, share in groups if moved]
        self.device = next(model.parameters()).device

    def tensors(self) -> dict[str, Tensor]:
        """The live moments, under their names in a checkpoint."""
        return {name: x for rule, _ in self.rules for name, x in rule.tensors().items()}

    @torch.no_grad()
    def step(self, learning_rate: Tensor | float, skip: Tensor | bool = False) -> None:
        """With `skip`, nothing changes, whatever the gradients hold. Tensors are never read on the host."""
        rate, skipped = (torch.as_tensor(x, device=self.device) for x in (learning_rate, skip))
        for rule, share in self.rules:
            rule.step(rate * share, skipped)
