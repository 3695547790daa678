"""Establishes what a block computes. Names count for nothing: each weight's role follows from the order of use."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...core.layout import as_map, as_pixels
from ...core.private import children
from .. import plain
from .forms import Form, Slots, forms
from .recipe import Recipe
from .rehearsal import (
    Audit,
    MismatchError,
    Name,
    Path,
    QuickDepthwise,
    StandIn,
    class_of,
    is_constant,
    layers,
    own_attributes,
    value_of,
)

TOLERANCE = 1e-11  # in float64, where another epsilon in a norm makes 1e-6
SAMPLES = [((2, 5, 7), 1.0), ((1, 4, 6), 1e-3)]  # batch, height and width; and the size of the values
# With no values, so at no cost. A fork may attend in windows, but only on large photos.
EXTREMES = [((1, 8192, 8192), torch.float32), ((33, 1001, 3001), torch.float16)]
OTHER_LAYERS = "its convolutions are not a 1 x 1, a depthwise 3 x 3 and a 1 x 1, once or twice"


def convolutions(block: nn.Module) -> list[nn.Conv2d]:
    return [conv for _, layer in layers(block) if (conv := plain.convolution_of(layer))]


def is_depthwise(conv: nn.Conv2d) -> bool:
    return conv.groups == conv.in_channels > 1


def input_channels(block: nn.Module) -> int | None:
    """None unless it has the layers of one of our forms."""
    found, linear = convolutions(block), sum(isinstance(layer, nn.Linear) for _, layer in layers(block))
    hidden = [conv.in_channels for conv in found if is_depthwise(conv) and conv.kernel_size == (3, 3)]
    dense = [conv for conv in found if conv.kernel_size == (1, 1) and conv.groups == 1]
    feeding = [conv.in_channels for conv in dense if conv.out_channels in hidden]
    if (len(found), len(hidden), linear) == (2, 2, 4):
        return hidden[0]
    return feeding[0] if feeding and (len(found), len(hidden), len(dense)) in ((3, 1, 2), (6, 2, 4)) else None


@torch.inference_mode(False)
def recognise(block: nn.Module) -> Recipe:
    """The recipe for a block, or a `MismatchError`. One with dropout is fused only for evaluation."""
    if (channels := input_channels(block)) is None:
        raise MismatchError(OTHER_LAYERS)
    with torch.device("cpu"), torch.enable_grad(), QuickDepthwise():
        recipe = in_mode(block, channels, training=False)
        if not any(name == "training" for _, name in recipe.attributes):
            return recipe
        try:
            other = in_mode(block, channels, training=True)
        except MismatchError:
            return recipe
    if other._replace(attributes={}) != recipe._replace(attributes={}):
        return recipe
    attributes = recipe.attributes | other.attributes
    return recipe._replace(attributes={key: value for key, value in attributes.items() if key[1] != "training"})


def in_mode(block: nn.Module, channels: int, training: bool) -> Recipe:
    generator = torch.Generator().manual_seed(0)

    def noise(shape: Sequence[int]) -> Tensor:
        return (torch.rand(shape, generator=generator, dtype=torch.float32) * 2 - 0.9).double()

    stand_in = StandIn(block, training, lambda shape: noise(shape) * math.prod(shape[1:]) ** -0.5)
    arguments = required_arguments(block)
    axis, audit = input_axis(stand_in, [noise(shape_of(SAMPLES[0][0], channels, 1)) for _ in arguments])
    paths = sorted(stand_in.layers, key=len)
    used = {path: tuple(name for owner, name in audit.used if owner == path) for path in paths}
    used |= {
        path: ("weight", "bias")[: len(used[path])] for path in paths if type_of(stand_in.layers[path]) is nn.Conv2d
    }
    names = [(path, name) for path in paths for name in used[path]]
    tensors = [stand_in.parameters[name] for name in names]
    possible = list(forms(*spelled(stand_in, list(audit.used), names), len(arguments)))
    for size, scale in SAMPLES:
        maps = [(noise(shape_of(size, channels, axis)) * scale).requires_grad_() for _ in arguments]
        out = stand_in.run(*(given := [x.clone() for x in maps]))[0]
        if not all(map(torch.equal, given, maps)):
            raise MismatchError("it writes to its input")
        form, ours = matching(possible, tensors, maps, axis, out)
        possible, grad = [form], noise(out.shape)
        grads = [torch.autograd.grad(y, [*maps, *tensors], grad, materialize_grads=True) for y in (ours, out)]
        if not difference(*grads) <= 1000 * TOLERANCE:
            raise MismatchError("its result is the same, but its gradients are not")

    attributes = stand_in.attributes() | same_at_any_size(block, training, channels, axis, audit)
    originals = dict(layers(block))
    for (path, name), value in attributes.items():
        if name != "training" and value_of(originals[path], name) != value:
            raise MismatchError(f"it changes its attribute `{name}`")
    plan = {path: expected(stand_in.layers[path], used[path]) for path in paths[1:]}
    lengths = {path: -1 if path and plan[path].size else len(children(originals[path])) for path in paths}
    return Recipe(
        form,
        arguments,
        channels,
        axis,
        class_of(block).forward,
        used[()],
        plan,
        [x.shape for x in tensors],
        attributes,
        lengths,
    )


def shape_of(size: tuple[int, ...], channels: int, axis: int) -> tuple[int, ...]:
    return (*size[:axis], channels, *size[axis:])


def required_arguments(block: nn.Module) -> tuple[str, ...]:
    _, *given = inspect.signature(class_of(block).forward).parameters.values()
    return tuple(x.name for x in given if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD) or ("",)


def type_of(layer: nn.Module) -> Any:
    """The class that a stand-in's layer stands in for."""
    return type(layer).__base__


def input_axis(stand_in: StandIn, maps: list[Tensor]) -> tuple[int, Audit]:
    """Whether it takes `[B, C, H, W]` or `[B, H, W, C]`."""
    try:
        return 1, stand_in.run(*maps)[1]
    except MismatchError as error:
        if error.__cause__ is None:
            raise
        try:
            return 3, stand_in.run(*(as_pixels(x).contiguous() for x in maps))[1]
        except MismatchError as other:
            raise (other if other.__cause__ is None else error) from None


def spelled(stand_in: StandIn, order: list[Name], names: list[Name]) -> tuple[str, list[Slots]]:
    """The weights in their order of use, as `forms` takes them."""
    letters, slots = "", []
    for path, name in order:
        if not isinstance(layer := stand_in.layers[path], nn.Conv2d | nn.Linear):
            letters += "v"
        elif (path, "forward") not in stand_in.read:
            raise MismatchError(f"it uses the weights of `{'.'.join(path)}` without calling it")
        elif name == "weight":
            letters += "l" if isinstance(layer, nn.Linear) else "d" if is_depthwise(layer) else "p"
        else:
            continue
        slots.append(tuple(names.index(x) if x in names else None for x in ((path, name), (path, "bias"))))
    return letters, slots


def matching(
    possible: list[Form], tensors: list[Tensor], maps: list[Tensor], axis: int, out: Tensor
) -> tuple[Form, Tensor]:
    """The first form that gives `out`, and its result."""
    errors = []
    for form in possible:
        with suppress(RuntimeError, ValueError):  # the weights' shapes do not fit it
            ours = form.plain(tensors, *(map(as_map, maps) if axis == 3 else maps))
            errors.append(difference([ours := as_pixels(ours) if axis == 3 else ours], [out]))
            if errors[-1] <= TOLERANCE and form.fits(tensors):
                return form, ours
    if not errors or min(errors) <= TOLERANCE:
        raise MismatchError("it has other weights than a norm, an attention and a feed-forward network have")
    raise MismatchError(f"it computes something else: a probe's result differs by {min(errors):.0e}")


@torch.no_grad()
def difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The largest relative error, and infinity for NaN."""
    errors = [(a - b).norm() / a.norm().clamp_min(1e-300) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).nan_to_num(math.inf).max())


def same_at_any_size(block: nn.Module, training: bool, channels: int, axis: int, audit: Audit) -> dict[Name, Any]:
    """Each step is the same, and grows with the pixels, with the batch or not at all. Gives the attributes read."""
    small = SAMPLES[0][0]
    attributes: dict[Name, Any] = {}
    for size, dtype in EXTREMES:
        stand_in = StandIn(block, training, lambda shape: torch.empty(shape, dtype=dtype, device="meta"))  # noqa: B023
        with torch.no_grad():
            steps = stand_in.run(*(stand_in.new(shape_of(size, channels, axis)) for _ in required_arguments(block)))[
                1
            ].steps
        growths = [(math.prod(size[:axes]), math.prod(small[:axes])) for axes in (0, 1, 3)]
        if len(steps) != len(audit.steps) or not all(
            large[:2] == step[:2] and any(large.elements * old == step.elements * new for new, old in growths)
            for large, step in zip(steps, audit.steps, strict=True)
        ):
            raise MismatchError("it computes something else at other sizes, in 16 bits or without gradients")
        attributes |= stand_in.attributes()
    return attributes


def expected(layer: nn.Module, tensors: tuple[str, ...]) -> plain.Layer:
    if isinstance(layer, nn.Conv2d):
        return plain.conv(layer.kernel_size[0], layer.bias is not None, depthwise=is_depthwise(layer))[()]
    return plain.layer(type_of(layer), tensors=tensors)[()]


def signature(block: nn.Module) -> list[Any]:
    """Blocks with equal signatures have one verdict."""
    found: list[tuple[Path, Any]] = []
    for path, layer in layers(block):
        if conv := plain.convolution_of(layer):
            found.append((path, nn.Conv2d.extra_repr(conv)))
        else:
            state = {name: x if is_constant(x) else id(x) for name, x in own_attributes(layer).items()}
            shapes = [(name, x.shape) for name, x in layer.named_parameters(recurse=False)]
            found.append((path, (class_of(layer), repr(state), shapes)))
    return found
