"""The classes that a twin's blocks get: each is the block's own, with another `forward`."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ...core.layout import as_map, as_pixels, channels_last, is_channels_last
from ...core.private import ORDINARY, unhooked
from ...ops.routing import Route, route
from ..stream import is_large
from .forms import Halves
from .probe import recognise
from .recipe import Recipe
from .rehearsal import RECIPE, UNFUSED, MismatchError, class_of


class Fused(nn.Module):
    """It runs the block's own `forward` unless the block, and the call, are as they were recognised."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (call := fused_call(self, args, kwargs)) is None:
            return super().forward(*args, **kwargs)
        recipe, tensors, maps = call
        out = recipe.form.fast(tensors, *maps)
        return as_pixels(out).contiguous() if recipe.axis == 3 else in_layout_of(maps[0], out)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds no verdict, since the block's code may have changed by the time that it is loaded."""
        state = nn.Module.__getstate__(self) | {RECIPE: None}
        return new_fused, (class_of(self),), state, None, None, restore

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fused":
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(getattr(self, RECIPE))] = getattr(self, RECIPE)
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin


def is_map(x: Any) -> bool:
    return x is not None and type(x) in ORDINARY and x.dim() == 4 and 0 not in x.shape[1:]


def fused_call(block: Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recipe, Any, Any] | None:
    """The block's recipe, its tensors and the maps, if this call can run fused."""
    recipe = getattr(block, RECIPE)
    if recipe is None or (maps := given_maps(recipe, args, kwargs)) is None:
        return None
    if recipe.form.gap(maps[0]) or recipe.change(block) or (tensors := recipe.tensors(block)) is None:
        return None
    return recipe, tensors, maps


def given_maps(recipe: Recipe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """As `[B, C, H, W]`. None if the call has any other argument."""
    maps: list[Any] = [*args, *[kwargs.get(name) for name in recipe.arguments[len(args) :]]]
    if len(args) + len(kwargs) != len(recipe.arguments):
        return None
    for x in maps:
        if not is_map(x) or x.shape != maps[0].shape or x.shape[recipe.axis] != recipe.channels:
            return None
    return [as_map(x) for x in maps] if recipe.axis == 3 else maps


def in_layout_of(x: Tensor, out: Tensor) -> Tensor:
    """The model's own code may count on it, as `view` does."""
    return out if is_channels_last(x) and not x.is_contiguous() else out.contiguous()


@functools.cache
def fused_class(kind: type) -> type:
    """It keeps the name, which wrappers such as FSDP's and accelerate's go by."""
    return type(kind.__name__, (Fused, kind), {UNFUSED: kind, "__module__": __name__})


def new_fused(kind: type) -> Any:
    return object.__new__(fused_class(kind))


def restore(block: Fused, state: dict[str, Any]) -> None:
    block.__setstate__(state)
    with suppress(MismatchError):
        vars(block)[RECIPE] = recognise(block)


class Run(nn.Sequential):
    """Fused blocks in a row. The maps between them stay channels-last."""

    def forward(self, input: Any) -> Any:
        if not is_map(input):
            return super().forward(input)
        x, large = channels_last(input), route("Run", input) is Route.KERNELS and is_large(input)
        for block in self:
            for step in (in_halves(block, x) if large else None) or [block]:
                x = step(x)
        return in_layout_of(input, x) if is_map(x) else x


def in_halves(block: Any, x: Any) -> list[Callable[[Tensor], Tensor]] | None:
    """Steps that do all that calling `block` would. Between them its input can be freed, which a call would hold."""
    plain = type(block).__base__ is Fused and type(block).__call__ is nn.Module.__call__
    if not plain or not unhooked(block, [()]) or (call := fused_call(block, (x,), {})) is None:
        return None
    form: Halves = call[0].form  # type: ignore[assignment]
    return [functools.partial(form._replace(rows=(row,)).fast, call[1]) for row in form.rows]
