"""Establishes what a block computes. Names count for nothing: each weight's role follows from the order of use."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...core.halves import Half
from ...core.layout import as_map, as_pixels
from ...core.private import children
from ...reference import functional
from .. import plain
from .recipe import Part, Recipe
from .rehearsal import Audit, MismatchError, Name, Path, StandIn, is_constant, layers, own_attributes, value_of

TOLERANCE = 1e-11  # in float64, where another epsilon in a norm makes 1e-6
SAMPLES = [((2, 5, 7), 1.0), ((1, 4, 6), 1e-3)]  # batch, height and width; and the size of the values
# With no values, so at no cost. A fork may attend in windows, but only on large photos.
EXTREMES = [((1, 8192, 8192), torch.float32), ((33, 1001, 3001), torch.float16)]
# v: a norm's weight or bias, or the temperature. p, d: a 1 x 1 and a depthwise convolution.
HALF = re.compile("(v?)(v?)(p)(d)(v?)(p)")
OTHER_LAYERS = "its convolutions are not a 1 x 1, a depthwise 3 x 3 and a 1 x 1, once or twice"


def convolutions(block: nn.Module) -> list[nn.Conv2d]:
    return [conv for _, layer in layers(block) if (conv := plain.convolution_of(layer))]


def is_depthwise(conv: nn.Conv2d) -> bool:
    return conv.groups == conv.in_channels > 1


def input_channels(block: nn.Module) -> int | None:
    found = convolutions(block)
    hidden = [conv.in_channels for conv in found if is_depthwise(conv) and conv.kernel_size == (3, 3)]
    dense = [conv for conv in found if conv.kernel_size == (1, 1) and conv.groups == 1]
    feeding = [conv.in_channels for conv in dense if conv.out_channels in hidden]
    return feeding[0] if feeding and (len(found), len(hidden), len(dense)) in ((3, 1, 2), (6, 2, 4)) else None


@torch.inference_mode(False)
def recognise(block: nn.Module, kind: Any) -> Recipe:
    """The recipe for a block of class `kind`, or a `MismatchError`. One with dropout is fused only for evaluation."""
    if (channels := input_channels(block)) is None:
        raise MismatchError(OTHER_LAYERS)
    with torch.device("cpu"), torch.enable_grad():
        recipe = in_mode(block, kind, channels, training=False)
        if not any(name == "training" for _, name in recipe.attributes):
            return recipe
        try:
            other = in_mode(block, kind, channels, training=True)
        except MismatchError:
            return recipe
    if other._replace(attributes={}) != recipe._replace(attributes={}):
        return recipe
    attributes = recipe.attributes | other.attributes
    return recipe._replace(attributes={key: value for key, value in attributes.items() if key[1] != "training"})


def in_mode(block: nn.Module, kind: Any, channels: int, training: bool) -> Recipe:
    generator = torch.Generator().manual_seed(0)

    def noise(shape: Sequence[int]) -> Tensor:
        return (torch.rand(shape, generator=generator, dtype=torch.float32) * 2 - 0.9).double()

    stand_in = StandIn(block, kind, training, lambda shape: noise(shape) * math.prod(shape[1:]) ** -0.5)
    axis, audit = input_axis(stand_in, noise(shape_of(SAMPLES[0][0], channels, 1)))
    paths = sorted(stand_in.layers, key=len)
    used = {path: tuple(name for owner, name in audit.used if owner == path) for path in paths}
    names = [(path, name) for path in paths for name in used[path]]
    tensors = [stand_in.parameters[name] for name in names]
    forms, errors = list(candidates(stand_in, list(audit.used), names, channels)), [0.0]
    for size, scale in SAMPLES:
        x = (noise(shape_of(size, channels, axis)) * scale).requires_grad_()
        out = stand_in.run(given := x.clone())[0]
        if not torch.equal(given, x):
            raise MismatchError("it writes to its input")
        results = [computed([part.half(tensors) for part in parts], x, axis) for parts in forms]
        errors = [difference([ours], [out]) for ours in results]
        if not min(errors) <= TOLERANCE:
            raise MismatchError(f"it computes something else: on a random input, by {min(errors):.0e} of the result")
        forms, ours, grad = [forms[best := errors.index(min(errors))]], results[best], noise(out.shape)
        grads = [torch.autograd.grad(y, [x, *tensors], grad, materialize_grads=True) for y in (ours, out)]
        if not difference(*grads) <= 100 * TOLERANCE:
            raise MismatchError("its result is the same, but its gradients are not")

    attributes = stand_in.attributes() | same_at_any_size(block, kind, training, channels, axis, audit)
    originals = dict(layers(block))
    for (path, name), value in attributes.items():
        if name != "training" and value_of(originals[path], name) != value:
            raise MismatchError(f"it changes its attribute `{name}`")
    plan = {path: expected(stand_in.layers[path], used[path]) for path in paths[1:]}
    lengths = {path: -1 if path and plan[path].size else len(children(originals[path])) for path in paths}
    return Recipe(
        forms[0], channels, axis, kind.forward, used[()], plan, [x.shape for x in tensors], attributes, lengths
    )


def shape_of(size: tuple[int, ...], channels: int, axis: int) -> tuple[int, ...]:
    return (*size[:axis], channels, *size[axis:])


def input_axis(stand_in: StandIn, x: Tensor) -> tuple[int, Audit]:
    """Whether it takes `[B, C, H, W]` or `[B, H, W, C]`."""
    try:
        return 1, stand_in.run(x)[1]
    except MismatchError as error:
        if error.__cause__ is None:
            raise
        try:
            return 3, stand_in.run(as_pixels(x).contiguous())[1]
        except MismatchError as other:
            raise (other if other.__cause__ is None else error) from None


def candidates(stand_in: StandIn, order: list[Name], names: list[Name], channels: int) -> Iterator[tuple[Part, ...]]:
    """Every block of ours that uses weights of these shapes in this order."""
    letters, slots = "", []
    for path, name in order:
        if not isinstance(layer := stand_in.layers[path], nn.Conv2d):
            letters += "v"
        elif (path, "forward") not in stand_in.read:
            raise MismatchError(f"it uses the weights of `{'.'.join(path)}` without calling it")
        elif name == "weight":
            letters += "d" if is_depthwise(layer) else "p"
        else:
            continue
        slots.append([names.index(x) if x in names else None for x in ((path, name), (path, "bias"))])
    matches, rows = list(HALF.finditer(letters)), []
    for match in matches:
        weight, bias, first, second, heads, last = (slots[match.start(k)] if match[k] else [None] for k in range(1, 7))
        own = [weight[0], bias[0], first[0], second[0], *(heads[:1] if match[5] else ()), last[0]]
        rows.append((*own, first[1], second[1], last[1]))
    tensors = [stand_in.parameters[name] for name in names]
    halves = [Part(row, False, True).half(tensors) for row in rows]
    whole = [(half.is_attention, half.gated) for half in halves] == [(True, True), (False, True)]
    if "".join(match[0] for match in matches) != letters or not (len(rows) == 1 or whole):
        raise MismatchError("it has other weights than a norm, an attention and a feed-forward network")
    if not all(fits(half, channels) for half in halves):
        raise MismatchError("its weights have other shapes")
    for centred, residual in itertools.product([False, True], [True] if whole else [True, False]):
        yield tuple(Part(row, centred, residual) for row in rows)


def fits(half: Half, channels: int) -> bool:
    outputs, (results, inputs) = half.weights[0].shape[0], half.weights[-1].shape[:2]
    if any(x is not None and len(x) != channels for x in half[:2]) or half.weights[1].shape[0] != outputs:
        return False
    if half.is_attention:
        return (outputs, inputs, results) == (3 * channels, channels, channels) and not channels % len(half.weights[2])
    return outputs in (inputs, 2 * inputs) and results == channels


def computed(halves: list[Half], x: Tensor, axis: int) -> Tensor:
    x = as_map(x) if axis == 3 else x
    for half in halves:
        x = (
            functional.layer_norm_mdta(x, *half)
            if half.is_attention
            else functional.layer_norm_gdfn(x, *half, half.gated)
        )
    return as_pixels(x) if axis == 3 else x


@torch.no_grad()
def difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The largest relative error, and infinity for NaN."""
    errors = [(a - b).norm() / a.norm().clamp_min(1e-300) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).nan_to_num(math.inf).max())


def same_at_any_size(
    block: nn.Module, kind: Any, training: bool, channels: int, axis: int, audit: Audit
) -> dict[Name, Any]:
    """Each step is the same, and grows with the pixels, with the batch or not at all. Gives the attributes read."""
    small, attributes = SAMPLES[0][0], {}
    for size, dtype in EXTREMES:
        stand_in = StandIn(block, kind, training, lambda shape: torch.empty(shape, dtype=dtype, device="meta"))  # noqa: B023
        with torch.no_grad():
            steps = stand_in.run(torch.empty(shape_of(size, channels, axis), dtype=dtype, device="meta"))[1].steps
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
    return plain.layer(type(layer).__mro__[1], tensors=tensors)[()]


def signature(block: nn.Module, kind: Any) -> list[Any]:
    """Blocks with equal signatures have one verdict."""
    found: list[tuple[Path, Any]] = []
    for path, layer in layers(block):
        if conv := plain.convolution_of(layer):
            found.append((path, nn.Conv2d.extra_repr(conv)))
        else:
            state = {name: x if is_constant(x) else id(x) for name, x in own_attributes(layer).items()}
            shapes = [(name, x.shape) for name, x in layer.named_parameters(recurse=False)]
            found.append((path, (type(layer) if path else kind, repr(state), shapes)))
    return found
