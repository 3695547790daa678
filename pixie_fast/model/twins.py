"""`fuse`, which makes a fast twin of any module, and `fusion_report`, which says what it found there."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar, overload

from torch import nn

from .. import reference
from ..core.private import children
from . import blocks, embedding, plain
from .foreign import probe
from .foreign.recipe import Recipe
from .foreign.rehearsal import RECIPE, MismatchError, class_of, layers
from .foreign.twin import Fused, Run, fused_class
from .pixie import FAST_PARTS, PixIE

Module = TypeVar("Module", bound=nn.Module)
FAST = FAST_PARTS | {reference.PixIE: PixIE}
OWN_BLOCKS = (*FAST_PARTS, *FAST_PARTS.values())
CHANGED = "one of its layers has a hook, or is not the plain one that it was"


class NothingToFuseWarning(UserWarning):
    """`fuse` found no block that it can speed up."""


@overload
def fuse(module: reference.PixIE) -> PixIE: ...  # type: ignore[overload-overlap]
@overload
def fuse(module: Module) -> Module: ...
def fuse(module: nn.Module) -> nn.Module:
    """A fast twin of `module` that shares its parameters, so an existing optimizer keeps working.

    It finds the reference's blocks, and Restormer's in anyone's model. `module` is left as it was.
    """
    check_module(module)
    twin = twin_of(module)
    if not any(isinstance(part, (Fused, *FAST.values())) for part in twin.modules()):
        message = f"fuse found nothing to speed up in {type(module).__name__}. {fusion_report(twin)}"
        warnings.warn(message, NothingToFuseWarning, stacklevel=2)
    return twin


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")


def twin_of(module: nn.Module) -> nn.Module:
    return shallow_copy(module, type(module)) if (twin := sped_up(module, Verdicts())) is module else twin


def shallow_copy(module: nn.Module, kind: type) -> nn.Module:
    twin: nn.Module = object.__new__(kind)
    state = nn.Module.__getstate__(module)  # a parametrised module refuses `copy.copy`
    vars(twin).update({name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in state.items()})
    return twin


def sped_up(module: nn.Module, verdicts: "Verdicts | None") -> nn.Module:
    """`module` itself, if nothing in it gains. With no `verdicts`, only the reference's blocks are looked for."""
    kind = FAST.get(type(module), class_of(module))
    if isinstance(module, OWN_BLOCKS):
        verdicts = None
    if verdicts is not None and isinstance(recipe := verdicts.on(module), Recipe):
        twin = shallow_copy(module, fused_class(kind))
        vars(twin)[RECIPE] = recipe
        return twin
    inside = {name: None if child is None else sped_up(child, verdicts) for name, child in children(module).items()}
    if kind is type(module) and all(inside[name] is child for name, child in children(module).items()):
        return module
    in_a_row = kind is nn.Sequential and all(
        isinstance(x, Fused) and getattr(x, RECIPE).axis == 1 for x in inside.values()
    )
    twin = shallow_copy(module, Run if in_a_row else kind)
    children(twin).update(inside)
    return twin


class Verdicts:
    """A model has few kinds of block, and each is probed once."""

    def __init__(self) -> None:
        self.known: list[tuple[Any, Recipe | str]] = []

    def on(self, module: nn.Module) -> Recipe | str | None:
        """Its recipe or why it has none; or None if it is nothing like a block."""
        if (
            isinstance(module, nn.ModuleList | nn.ModuleDict)
            or plain.convolution_of(module)
            or "forward" in vars(module)
        ):
            return None
        depths = [len(path) for path, x in layers(module) if (c := plain.convolution_of(x)) and probe.is_depthwise(c)]
        if not depths or (isinstance(module, nn.Sequential) and min(depths) > 1):
            return None
        if probe.input_channels(module) is None:
            return None if isinstance(module, nn.Sequential) else probe.OTHER_LAYERS
        signature = probe.signature(module)
        for known, verdict in self.known:
            if known == signature:
                return verdict
        try:
            verdict = probe.recognise(module)
        except MismatchError as error:
            verdict = str(error)
        self.known.append((signature, verdict))
        return verdict


class Report(dict[str, str | None]):
    """For each block by its name, None if it is fused, and otherwise why not."""

    def __str__(self) -> str:
        lines = [f"{list(self.values()).count(None)} fused, and {sum(x is not None for x in self.values())} not."]
        for reason in dict.fromkeys(self.values()):
            names = [name or "(the model itself)" for name, own in self.items() if own == reason]
            listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
            lines.append(f"Fused: {listed}" if reason is None else f"Not fused, as {reason}: {listed}")
        return "\n".join(lines) if self else "It has no block like Restormer's or PixIE's."


def fusion_report(module: nn.Module) -> Report:
    """Which blocks of a twin would run fused if it were called now, and why the others would not."""
    check_module(module)
    return Report(findings(module, (), Verdicts(), None))


def findings(
    module: nn.Module, path: tuple[str, ...], verdicts: Verdicts, bypass: str | None
) -> Iterator[tuple[str, str | None]]:
    name = ".".join(path)
    if "forward" in vars(module):
        bypass = "it, or a module around it, has had its `forward` replaced, which may call the original"
    if isinstance(module, Fused) and (recipe := getattr(module, RECIPE)) is not None:
        reason = bypass or recipe.form.gap(next(module.parameters())) or recipe.change(module)
        yield name, reason or (None if recipe.holds(module) else CHANGED)
    elif type(module) in FAST_PARTS.values():
        if plan := plan_of(module):
            yield name, bypass or (None if plain.sources(module, plan) else CHANGED)
    else:
        if isinstance(verdict := verdicts.on(module), Recipe):
            yield name, "it has not been through `fuse`"
            return
        inside = [
            x for step, child in module.named_children() for x in findings(child, (*path, step), verdicts, bypass)
        ]
        if verdict and not (inside and verdict is probe.OTHER_LAYERS):  # which would name all that holds a block
            yield name, verdict
        yield from inside


def plan_of(block: nn.Module) -> plain.Plan | None:
    if isinstance(block, blocks.DPPB):
        return blocks.PIXEL_BLOCKS[block.smooth is not None, block.attn is not None]
    plans = {
        blocks.DenoisingBlock: blocks.BOTH_HALVES,
        blocks.LayerNormMDTA: blocks.FIRST_HALF,
        blocks.LayerNormGDFN: blocks.SECOND_HALF,
        blocks.SCC: blocks.COMPACTION,
        embedding.MRPE: embedding.LAYERS,
    }
    return plans.get(type(block))
