"""Counts what a call would launch on a GPU, and the bytes that it would move, by running it on meta tensors.

A launch moves each of its tensors once: that is its traffic if every re-read hits a cache. These are counts, never
timings. To err against ourselves, the launches hidden inside torch operators are counted only for the fast model.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from triton.runtime.jit import KernelInterface

import pixie_fast
from pixie_fast.core.layout import is_channels_last
from pixie_fast.kernels.common import launch
from pixie_fast.ops import routing
from pixie_fast.tuning.parity import Mode

from .cases import Case

aten = torch.ops.aten
NO_LAUNCH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}


@dataclass
class Launch:
    name: str
    bytes: int
    kernel: Any = field(default=None, repr=False)  # None for a torch operator
    grid: tuple[int, ...] = ()
    args: tuple[Any, ...] = field(default=(), repr=False)
    settings: dict[str, Any] = field(default_factory=dict)
    multiply_adds: int = 0  # of a torch operator


def size(*tree: Any) -> int:
    """The bytes that the tensors in `tree` span, each tensor once and broadcasts not counted."""
    tensors = {id(x): x for x in tree_leaves(tree) if isinstance(x, Tensor)}.values()
    return sum(
        x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors
    )


class Recorder(TorchDispatchMode):
    """Logs torch operators, and steps into our ops to log what they launch."""

    def __init__(self, strict: bool) -> None:
        super().__init__()
        self.strict = strict
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "pixie_fast":
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs or {})
        out = func(*args, **kwargs or {})
        if func.overloadpacket in (aten.convolution, aten.convolution_backward):
            out = as_cudnn(func, args, out)
        if not func.is_view and func.overloadpacket not in NO_LAUNCH and size(out):
            formula = flop_registry.get(func.overloadpacket)
            work = 0 if formula is None else formula(*args, **kwargs or {}, out_val=out) // 2
            name = f"aten.{func.overloadpacket.__name__}"
            self.launches.append(Launch(name, size(args, kwargs, out), multiply_adds=work))
            if self.strict:
                self.launches.extend(hidden_launches(func.overloadpacket, args, out))
        return out

    def record(self, kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *args, **settings: self.launches.append(
            Launch(kernel.fn.__name__, size(args), kernel, grid, args, settings)
        )


def hidden_launches(operator: Any, args: Any, out: Any) -> Iterator[Launch]:
    """What PyTorch launches on a GPU inside one operator, beside its main kernel."""
    if operator is aten.convolution:
        if is_channels_last(out):
            yield from (Launch("layout copy", 2 * size(x)) for x in args[:2] if not is_channels_last(x))
        if args[2] is not None:
            yield Launch("bias", 2 * size(out))
    elif operator is aten.convolution_backward:
        grad, x, _, *_, (need_x, need_weight, need_bias) = args
        if is_channels_last(x) and not is_channels_last(grad):
            yield Launch("layout copy", 2 * size(grad))
        yield from (Launch("gradient", size(grad)) for need in (need_x and need_weight, need_bias) if need)
    elif operator is aten.addmv or (operator is aten.addmm and args[0].dim() == 2):
        yield Launch("copy", 2 * size(out))
    elif operator is aten.constant_pad_nd:
        yield Launch("fill", size(out))
    elif operator is aten.cat and out.dim() > 4:
        yield from (Launch("copy", 0) for _ in args[0][1:])


def as_cudnn(func: Any, args: Any, out: Any) -> Any:
    """Meta tensors lose the layout in a convolution. cuDNN returns channels-last if either operand is."""
    x, weight = args[:2] if func.overloadpacket is aten.convolution else args[1:3]
    if not any(is_channels_last(t) and not t.is_contiguous() for t in (x, weight)):
        return out

    def relaid(t: Tensor | None) -> Tensor | None:
        return t if t is None or t.dim() != 4 else torch.empty_like(t, memory_format=torch.channels_last)

    return relaid(out) if isinstance(out, Tensor) else tuple(map(relaid, out))


@contextmanager
def recording(target: str = "sm_90", strict: bool = False, recorder: Recorder | None = None) -> Iterator[list[Launch]]:
    """Every op takes the Triton backend, with the launch settings of `target`, but nothing runs."""
    recorder = recorder or Recorder(strict)
    family = launch.family_of(target)
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: recorder.record(kernel, grid)),
        mock.patch.object(routing, "device_gap", lambda device: None),
        mock.patch.object(launch, "family", lambda device: family),
        pixie_fast.backend("triton"),
        recorder,
    ):
        yield recorder.launches


class Allocations(Recorder):
    """Follows the bytes in live tensors. A convolution's workspace is not among them."""

    def __init__(self) -> None:
        super().__init__(strict=False)
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = super().__torch_dispatch__(func, types, args, kwargs)
        old = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, Tensor)):
            if storage._cdata not in old and storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return out

    def record(self, kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *args, **settings: None  # a log would keep the tensors alive


def peak_bytes(case: Case, mode: Mode, backend: Literal["triton", "torch"] = "triton", fast: bool = True) -> int:
    """The most that inference on a GPU holds at once, beyond its inputs and weights."""
    case, allocations = case.to("meta", mode.dtype), Allocations()
    module = case.fast() if fast else case.reference
    with torch.no_grad(), recording(recorder=allocations), pixie_fast.backend(backend):
        module(*case.inputs.values())
    return allocations.peak


@dataclass
class Trace:
    forward: list[Launch]
    backward: list[Launch]
    saved_bytes: int  # what autograd keeps between the two, apart from the parameters

    @property
    def kernels(self) -> list[Launch]:
        return [x for x in self.forward + self.backward if x.kernel is not None]


def trace(case: Case, mode: Mode, *, fast: bool = True, backward: bool = True, target: str = "sm_90") -> Trace:
    """Build a large `case` under `torch.device("meta")`, so that it is never allocated.

    Autocast passes over meta tensors, so an autocast mode is traced on the CPU, where torch operators really run.
    """
    case = case.to("meta" if mode.autocast is None else "cpu", mode.dtype)
    module = case.fast() if fast else case.reference
    inputs = [x.detach().requires_grad_(backward and name not in case.frozen) for name, x in case.inputs.items()]
    saved: dict[int, int] = {}

    def keep(x: Tensor) -> Tensor:
        saved[x.untyped_storage()._cdata] = x.untyped_storage().nbytes()
        return x

    with mode.multiplying(), torch.set_grad_enabled(backward), recording(target, strict=fast) as launches:
        with mode.casting(torch.device("cpu")), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            out = module(*inputs)
        count = len(launches)
        if backward:
            leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
            torch.autograd.grad(out, leaves, torch.empty_like(out))
    for parameter in module.parameters():
        saved.pop(parameter.untyped_storage()._cdata, None)
    return Trace(launches[:count], launches[count:], sum(saved.values()))
