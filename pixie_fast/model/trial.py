"""Before a GPU's first use, compares the kernels with the portable path on a small input. The verdict is kept."""

import copy
import functools
import json
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import cache
from ..core.private import all_layers_are_changed
from ..data.files import staged
from ..kernels import tuned
from ..ops.routing import PortablePathWarning, Route, backend, is_chosen, route
from ..reference import Config
from ..reference.model import autocast_dtype
from .pixie import PixIE

SHAPE = (2, 3, 100, 150)
MARGIN = 4  # the kernels' error may be this many times the portable path's
SINGLE_BOUND = 0.5  # for one gradient, unless the portable path's error is near it

LossMaker = Callable[[], nn.Module]

_one_at_a_time = threading.Lock()


class Trial(NamedTuple):
    """All that selects the kernels' code, apart from the versions."""

    config: Config
    device: torch.device
    dtype: torch.dtype
    autocast: torch.dtype | None
    tf32: bool
    backward: bool
    loss: LossMaker | None = None  # of a loss between two images, if that has kernels too


def checked_backend(model: PixIE, backward: bool = False, loss: LossMaker | None = None) -> AbstractContextManager:
    """The portable path, if the kernels fail for this model under the present autocast. A chosen backend stays."""
    x = next(model.parameters())
    if is_chosen() or route("PixIE", x) is not Route.KERNELS or all_layers_are_changed():
        return nullcontext()
    config = replace(model.config, encoder=None, encoder_revision=None, max_prompt_tokens=None, token_dim=16)
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    trial = Trial(config, x.device, x.dtype, autocast_dtype(x), tf32, backward, loss)
    with _one_at_a_time:
        return nullcontext() if passes(trial) else backend("torch")


@functools.cache
def passes(trial: Trial) -> bool:
    subject = describe(trial)
    path = cache.path("kernels", subject)
    try:
        if not isinstance(fault := json.loads(path.read_bytes())["fault"], str | None):
            raise TypeError(fault)
    except (OSError, ValueError, LookupError, TypeError):  # there is none yet, or it is damaged
        fault = find_fault(trial)
        with suppress(OSError), staged(path) as staging:
            staging.write_text(json.dumps({**subject, "fault": fault}, indent=2) + "\n")
    if fault is not None:
        message = f"On {subject['device']}, the Triton kernels {fault}. To try them again, delete {path}."
        try:
            torch.zeros(1, device=trial.device).cpu()
        except RuntimeError as error:  # CUDA does not recover from a bad access
            raise OSError(f"{message} They left the GPU unusable: start again, for the portable path.") from error
        warnings.warn(f"{message} The portable path runs instead, which is slower.", PortablePathWarning, stacklevel=3)
    return fault is None


def describe(trial: Trial) -> dict[str, Any]:
    """What a verdict holds for, tuned launch settings included."""
    subject = {name: getattr(value, "__name__", str(value)) for name, value in trial._asdict().items()}
    settings = sorted((str(key), values) for key, values in tuned.of(trial.device).items())
    return subject | cache.describe(trial.device, "kernels", "ops", "model") | {"tuned": settings}


@torch.no_grad()
def randomise(module: nn.Module) -> nn.Module:
    """Gives every parameter a random value that keeps activations near 1. Zero gates would hide every fault."""
    for name, parameter in module.named_parameters():
        if "temperature" in name:
            parameter.uniform_(1, 4)
        elif parameter.dim() > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5 * (0.5 if "modulation" in name else 1))
        else:
            parameter.normal_(1 if "norm" in name and name.endswith("weight") else 0, 0.3)
    return module


@torch.inference_mode(False)
def find_fault(trial: Trial) -> str | None:
    """On a model of its own, with one pixel block at each scale. The portable path in float64 is the truth."""
    with torch.device("cpu"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model: Any = PixIE(**asdict(trial.config))
        for scale in model.scales:
            del scale.blocks[1:]
        randomise(model).to(trial.device, trial.dtype)
        loss = None if trial.loss is None else trial.loss().to(trial.device, trial.dtype)
        tokens = [torch.randn(SHAPE[0], trial.config.token_dim, 5, 7)] * trial.config.uses_tokens
        tensors = [x.to(trial.device, trial.dtype) for x in (torch.randn(SHAPE), torch.rand(SHAPE), *tokens)]
    with backend("torch"):
        exact: Any = [None if x is None else copy.deepcopy(x).double() for x in (model, loss)]
        want = results(trial, *exact, *(x.double() for x in tensors))
        portable = results(trial, model, loss, *tensors)
    try:
        got = results(trial, model, loss, *tensors)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, its build step and the driver share no narrower class
        return f"failed to launch ({type(error).__name__}: {' '.join(str(error).split())[-300:]})"
    for name, x in want.items():
        ours, theirs = (float((found[name] - x).norm() / x.norm()) for found in (got, portable))
        least = (1e-2 if trial.tf32 else 1e-4) if name in ("the output", "the gradients") else SINGLE_BOUND
        if not ours <= max(least, MARGIN * theirs):
            return f"differ from the portable path in {name}: their error is {ours:.2g}, and its own {theirs:.2g}"
    return None


def results(trial: Trial, model: Any, loss: Any, grad: Tensor, *inputs: Tensor) -> dict[str, Tensor]:
    """In float64 on the CPU. A gradient of a few elements can be mostly rounding, so it counts only with the rest."""
    casting = torch.autocast(trial.device.type, trial.autocast, enabled=trial.autocast is not None, cache_enabled=False)
    with torch.set_grad_enabled(trial.backward), casting:
        out = model(*inputs)
    found = {"the output": out.detach().cpu().double()}
    if trial.backward:
        names, parameters = zip(*model.named_parameters(), strict=True)
        with torch.autocast(trial.device.type, enabled=False):
            grads = [x.cpu().double().flatten() for x in torch.autograd.grad(out, parameters, grad)]
        found["the gradients"] = torch.cat(grads)
        found |= {f"the gradient of {name}": x for name, x in zip(names, grads, strict=True) if len(x) >= 16}
    if loss is not None:
        image = inputs[0].detach().requires_grad_()
        with torch.enable_grad(), casting:
            value = loss(image, inputs[0].flip(2))
        found["the loss"] = value.detach().cpu().double()
        found["the loss's gradient"] = torch.autograd.grad(value, image, torch.ones_like(value))[0].cpu().double()
    return found
