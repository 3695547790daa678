"""Reads the weights of layers that a fused step stands in for, if calling them would do nothing more than it does.

Nothing is remembered between calls, so nothing can go stale.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core.precision import without_autocast
from ..core.private import ORDINARY, children, unhooked

LORA = "peft.tuners.lora.layer", "Conv2d"

Source = Tensor | Callable[[], Tensor]


class Layer(NamedTuple):
    """What a step expects of one layer."""

    forwards: dict[type, Any]  # the classes that it may have, each with the `forward` that it was defined with
    tensors: tuple[str, ...] = ()  # what the step reads
    size: int = 0  # of a convolution's kernel
    depthwise: bool = False
    growth: int = 0  # outputs for each input, where the step depends on it


Plan = dict[tuple[str, ...], Layer]  # by their paths, in the order of the step's weights


def layer(*kinds: type[nn.Module], tensors: tuple[str, ...] = (), **geometry: Any) -> Plan:
    return {(): Layer({kind: kind.forward for kind in kinds}, tensors, **geometry)}


def conv(size: int, bias: bool = False, kind: type[nn.Conv2d] = nn.Conv2d, **geometry: Any) -> Plan:
    return layer(kind, tensors=("weight", "bias") if bias else ("weight",), size=size, **geometry)


def named(**plans: Plan) -> Plan:
    """The plan of a module with these children. A name may be a dotted path."""
    return {(*name.split("."), *path): part for name, plan in plans.items() for path, part in plan.items()}


def convolution_of(module: Any) -> nn.Conv2d | None:
    """The convolution that a layer is, or that PEFT's LoRA adapts."""
    module = module.base_layer if (type(module).__module__, type(module).__name__) == LORA else module
    return module if isinstance(module, nn.Conv2d) else None


def weights(root: nn.Module, plan: Plan, x: object = None) -> list[Any] | None:
    """The effective weights of the layers in `plan`, or None if they, or their input `x`, are not plain.

    Computed weights come last, and once: reading one can change it, as under spectral normalisation.
    """
    found = sources(root, plan) if type(x) in ORDINARY else None
    return None if found is None else [x if isinstance(x, Tensor) else x() for x in found]


def sources(root: nn.Module, plan: Plan) -> list[Source] | None:
    if (layers := unhooked(root, plan)) is None:
        return None
    found: list[Source] = []
    for (module, parameters), part in zip(layers, plan.values(), strict=True):
        forwards, tensors, size, depthwise, growth = part
        kind: Any = type(module)
        if kind not in forwards:
            if nn.Conv2d in forwards and (kind.__module__, kind.__name__) == LORA:
                if (adapted := lora_sources(module, part)) is None:
                    return None
                found += adapted
                continue
            if kind.__module__ != "torch.nn.utils.parametrize" or (kind := kind.__base__) not in forwards:
                return None
        if type(module).forward is not forwards[kind]:
            return None
        if size and (
            module.kernel_size != (size, size)
            or module.padding not in ((size // 2, size // 2), "same")
            or (module.stride, module.dilation, module.padding_mode) != ((1, 1), (1, 1), "zeros")
            or module.groups != (module.out_channels if depthwise else 1)
            or (growth and module.out_channels != growth * module.in_channels)
            or ("bias" not in tensors and parameters.get("bias", "computed") is not None)
        ):
            return None
        for name in tensors:
            if name not in parameters and name in children(module).get("parametrizations", ()):
                found.append(partial(getattr, module, name))
                continue
            x = parameters[name] if name in parameters else getattr(module, name)
            if x is None or type(x) not in ORDINARY or (size and name == "weight" and x.shape[2:] != (size, size)):
                return None
            found.append(x)
    return found


def lora_sources(lora: Any, part: Layer) -> list[Source] | None:
    """PEFT's LoRA, in its basic form and with no dropout at work, is a change of the weight."""
    if part.depthwise or not hasattr(lora, "lora_variant") or (lora.disable_adapters and lora.merged):
        return None
    plan: Plan = {("base_layer",): part}
    scales = []
    for name in () if lora.disable_adapters or lora.merged else lora.active_adapters:
        if name in lora.lora_A:
            dropout = lora.lora_dropout[name]
            if name in lora.lora_variant or (dropout.training and getattr(dropout, "p", 0)):
                return None
            plan["lora_A", name] = part._replace(tensors=("weight",), growth=0)
            plan["lora_B", name], plan["lora_dropout", name] = POINTWISE, IDLE
            scales.append(lora.scaling[name])
    if (found := sources(lora, plan)) is None:
        return None
    count = len(part.tensors)
    return [partial(adapted_weight, scales, found[0], *found[count:]), *found[1:count]]


def adapted_weight(scales: list[float], *parts: Source) -> Tensor:
    weight, *factors = [x if isinstance(x, Tensor) else x() for x in parts]
    total = weight
    with without_autocast(weight):
        for scale, a, b in zip(scales, factors[::2], factors[1::2], strict=True):
            total = total + scale * (b.flatten(1) @ a.flatten(1)).view(weight.shape)
    return total.to(weight.dtype)


POINTWISE, IDLE = conv(1)[()], layer(nn.Identity, nn.Dropout)[()]
