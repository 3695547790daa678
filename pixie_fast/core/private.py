"""Every use of torch's private API. Each answers a question that has no public answer, or none that is cheap."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks

# Types that give no operator a meaning of their own. The compiler's two stand in for a plain tensor.
ORDINARY = (Tensor, nn.Parameter, type(None), FakeTensor, FunctionalTensor)
CONV_FORWARD, CONV_STEP = nn.Conv2d.forward, nn.Conv2d._conv_forward


def is_transformed() -> bool:
    """Under torch.func, forward-mode AD, jit.trace or export. torch 2.11 compiles `is_exporting()` to True."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
        or torch.compiler._is_exporting_flag
    )


def needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether autograd, a dispatch mode or a fake tensor has to see an op's call."""
    return (
        (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments))  # type: ignore[attr-defined]
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or type(arguments[0]) is FakeTensor
    )


def as_own_matrix(pixels: Tensor) -> Tensor:
    """`flatten(0, 2)` of a tensor that nothing else holds. A view written in place would cost backward five copies."""
    return torch.ops.aten._unsafe_view(pixels.contiguous(), (-1, pixels.shape[3]))


def all_layers_are_changed() -> bool:
    """By a global hook, or a patch of `nn.Conv2d` itself."""
    return (
        bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
        or bool(hooks._global_backward_hooks or hooks._global_backward_pre_hooks)
        or nn.Conv2d.forward is not CONV_FORWARD
        or nn.Conv2d._conv_forward is not CONV_STEP
    )


def unhooked(root: nn.Module, paths: Iterable[Sequence[str]]) -> list[tuple[Any, dict[str, Any]]] | None:
    """The module at each path, and its own parameters. None if one is missing, or has a hook or a replaced method."""
    if all_layers_are_changed():
        return None
    found = []
    for path in paths:
        layer: Any = root
        for name in path:
            if (layer := layer._modules.get(name)) is None:
                return None
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
            return None
        if "forward" in layer.__dict__ or "_conv_forward" in layer.__dict__:
            return None
        found.append((layer, layer._parameters))
    return found


def children(module: nn.Module) -> dict[str, Any]:
    """The live table. Unlike `named_children`, it has every name of a module that is registered twice."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, with those that are None."""
    return module._parameters


def fingerprint(roots: list[nn.Module], packages: tuple[str, ...], held: list[Any] | None = None) -> list[Any] | None:
    """All that calling these modules depends on, but for the values in their tensors. `held` gets what it names.

    None if a layer has a hook or a replaced method, or has a class from outside `packages`.
    """
    state: list[Any] = []
    layers: list[Any] = list(roots)
    for layer in layers:
        kind, attributes = type(layer), layer.__dict__
        changed = layer._forward_hooks or layer._forward_pre_hooks or "forward" in attributes
        if changed or "_conv_forward" in attributes or not kind.__module__.startswith(packages):
            return None
        tensors = [x for x in (*layer._parameters.values(), *layer._buffers.values()) if x is not None]
        if any(type(x) not in ORDINARY for x in tensors):
            return None
        state += kind, kind.forward, *map(id, attributes.values()), *layer._modules
        state += [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors]
        layers += [child for child in layer._modules.values() if child is not None]
        if held is not None:
            held += *attributes.values(), *(x.detach() for x in tensors)
    return None if all_layers_are_changed() else state
