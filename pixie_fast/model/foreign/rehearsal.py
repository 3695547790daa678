"""Runs a stand-in for someone's block, on weights of its own, and records all that it reads and computes."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...core.private import children, own_parameters
from ...reference.functional import L2_NORM_EPS
from ..plain import convolution_of

Path = tuple[str, ...]
Name = tuple[Path, str]  # a layer, and one of its attributes

MISSING = "(no such attribute)"
RECIPE, UNFUSED = "_fused_recipe", "_unfused_class"  # attributes of a fused block
MODULE_NAMES = {*dir(nn.Module), *vars(nn.Module())} - {"forward", "training"}
GEOMETRY = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"
COPIES = {"clone", "_unsafe_view", "split", "split_with_sizes", "unbind"}
# These are analytic, so a formula in them that matches ours on random numbers matches it everywhere.
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal", "erf", "gelu", "_softmax"}
ARITHMETIC |= {"sum", "mean", "var", "var_mean", "std", "linalg_vector_norm", "native_layer_norm"}
ARITHMETIC |= {"convolution", "im2col", "mm", "bmm", "addmm"}


class MismatchError(Exception):
    """Why a block is not one that we know."""


class Step(NamedTuple):
    operator: str
    numbers: tuple[float, ...]
    elements: int  # of its result


def class_of(module: nn.Module) -> Any:
    """The class that its author gave it."""
    return getattr(type(module), UNFUSED, type(module))


def layers(root: nn.Module, path: Path = ()) -> Iterator[tuple[Path, nn.Module]]:
    """`root` and all below it, but nothing inside an adapted convolution."""
    yield path, root
    for name, child in () if convolution_of(root) else children(root).items():
        if child is not None:
            yield from layers(child, (*path, name))


def value_of(module: nn.Module, name: str) -> Any:
    """An attribute, in a form that compares equal between copies of a module."""
    value = getattr(module, name, MISSING)
    return value.__func__ if isinstance(value, MethodType) and value.__self__ is module else value


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that its class gave it, and its buffers."""
    skipped = MODULE_NAMES | {"forward", "training", RECIPE}
    return {name: x for name, x in vars(module).items() if name not in skipped} | dict(module.named_buffers("", False))


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str | FunctionType | BuiltinFunctionType)


class StandIn:
    """A copy of a block without its hooks and adapters. `new` makes each parameter from its shape."""

    def __init__(self, block: nn.Module, training: bool, new: Callable[[Sequence[int]], Tensor]) -> None:
        self.training, self.new, self.running = training, new, False
        self.read: set[Name] = set()
        self.parameters: dict[Name, Tensor] = {}
        self.layers: dict[Path, Any] = {}
        with anyones_code():
            self.root = self.copied(block, ())

    def copied(self, module: Any, path: Path) -> nn.Module:
        if conv := convolution_of(module):
            geometry = {name: getattr(conv, name) for name in GEOMETRY}
            module = nn.Conv2d(**geometry, bias=conv.bias is not None, device="meta")
        layer: Any = object.__new__(self.spying(class_of(module), path))
        self.layers[path] = layer
        nn.Module.__init__(layer)
        for name, value in own_attributes(module).items():
            vars(layer)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        vars(layer)["training"] = self.training
        for name, x in own_parameters(module).items():
            own_parameters(layer)[name] = None if x is None else nn.Parameter(self.new(x.shape))
            if x is not None:
                self.parameters[path, name] = own_parameters(layer)[name]
        for name, child in children(module).items():
            children(layer)[name] = None if child is None else self.copied(child, (*path, name))
        return layer

    def spying(self, kind: Any, path: Path) -> type:
        def get(module: nn.Module, name: str) -> Any:
            if self.running and name not in MODULE_NAMES:
                self.read.add((path, name))
            return kind.__getattribute__(module, name)

        def put(module: nn.Module, name: str, value: Any) -> None:
            if self.running:
                raise MismatchError(f"it sets its attribute `{dotted(path, name)}`")
            kind.__setattr__(module, name, value)

        return type(kind.__name__, (kind,), {"__getattribute__": get, "__setattr__": put})

    def run(self, *maps: Tensor) -> tuple[Tensor, "Audit"]:
        audit, self.running = Audit(maps, self.parameters), True
        try:
            with anyones_code(), undrawn(), audit:
                out = self.root.forward(*maps)
        finally:
            self.running = False
        if not isinstance(out, Tensor) or (out.shape, out.dtype) != (maps[0].shape, maps[0].dtype):
            raise MismatchError("it does not return one map like its input")
        return out, audit

    def attributes(self) -> dict[Name, Any]:
        """What it has read, apart from layers and parameters. The convolutions' own reads are known."""
        found = {}
        for path, name in sorted(self.read):
            value = value_of(self.layers[path], name)
            if (
                name == "forward"
                or isinstance(self.layers[path], nn.Conv2d)
                or isinstance(value, nn.Module | nn.Parameter)
            ):
                continue
            if not is_constant(value):
                raise MismatchError(
                    f"it reads `{dotted(path, name)}`, a {type(value).__name__}, which may change unseen"
                )
            found[path, name] = value
        return found


def dotted(path: Path, name: str) -> str:
    return ".".join((*path, name))


@contextmanager
def anyones_code() -> Iterator[None]:
    try:
        yield
    except MismatchError:
        raise
    except Exception as error:
        raise MismatchError(f"on a probe it raises {type(error).__name__}: {error}".splitlines()[0][:200]) from error


@contextmanager
def undrawn() -> Iterator[None]:
    """Python's and NumPy's generators must not be drawn from. `Audit` stops torch's."""
    before = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        if pickle.dumps(before) != pickle.dumps((random.getstate(), np.random.get_state())):
            random.setstate(before[0])
            np.random.set_state(before[1])
            raise MismatchError("it draws random numbers")


class QuickDepthwise(TorchFunctionMode):
    """In float64 torch convolves one channel after another, which takes minutes on a machine whose cores are busy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d:
            names = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
            given: Any = dict(zip(names[2:], (None, 1, 0, 1, 1), strict=True)) | dict(zip(names, args, strict=False))
            x, weight, bias, *geometry, groups = map((given | (kwargs or {})).__getitem__, names)
            if weight.shape == (groups, 1, 3, 3) and all(value in (1, (1, 1), "same") for value in geometry):
                out = (F.unfold(x, 3, padding=1).unflatten(1, (groups, 9)) * weight.view(-1, 9, 1)).sum(2)
                return (out if bias is None else out + bias[:, None]).view(x.shape)
        return func(*args, **kwargs or {})


class Audit(TorchDispatchMode):
    """Stops, before it runs, any operator that our blocks do not need, or that touches a tensor from elsewhere."""

    def __init__(self, maps: tuple[Tensor, ...], parameters: dict[Name, Tensor]) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.own = {id(tensor): tensor for tensor in (*maps, *parameters.values())}
        self.used: dict[Name, None] = {}  # in the order of first use
        self.steps: list[Step] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = func.overloadpacket.__name__.removesuffix("_"), tree_leaves((args, kwargs))
        numbers, moves = tuple(x for x in operands if isinstance(x, float)), func.is_view or name in COPIES
        is_floor = name in ("clamp_min", "clamp") and [x for x in args[1:] if x is not None] == [L2_NORM_EPS]
        if not (moves or is_floor or name in ARITHMETIC):
            raise MismatchError(f"it calls `{name}`")
        for x in operands:
            if isinstance(x, Tensor) and id(x) not in self.own:
                raise MismatchError("it uses a tensor that is neither its input nor a parameter")
            if isinstance(x, Tensor) and id(x) in self.names:
                self.used[self.names[id(x)]] = None
        out = func(*args, **kwargs or {})
        results = [x for x in tree_leaves(out) if isinstance(x, Tensor)]
        self.own |= {id(x): x for x in results}
        if not moves:
            self.steps.append(Step(name, numbers, results[0].numel()))
        return out
