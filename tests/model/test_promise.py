"""A fast module computes what the one that it replaces would have. The same is done to both, and they are compared."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils._pytree import tree_map_only

import pixie_fast
from bench import cases
from pixie_fast import reference

from ..support import DEVICE, assert_close_together, outputs_and_gradients
from .test_parity import tiny

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:Full backward")
BLOCKS = {
    "denoising_block": lambda: cases.denoising_block(1, 4, 5, 8, 2),
    "layer_norm_mdta": lambda: cases.layer_norm_mdta(1, 4, 5, 8),
    "layer_norm_gdfn": lambda: cases.layer_norm_gdfn(1, 4, 5, 8),
    "dppb": lambda: cases.dppb(1, 16, 48, 4, attn_dim=4),
    "mrpe": lambda: cases.Case(cases.randomise(reference.MRPE(8)), cases.maps((1, 8, 6, 7), "x")),
}


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class Adapted(nn.Module):
    """It shows its base layer's weight, as adapters do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.gain = base, nn.Parameter(torch.tensor(1.5, device=DEVICE))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, *inputs):
        return self.gain * self.base(*inputs)


class Halving(torch.Tensor):
    """A weight that means something else to a convolution, as a quantised one does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) / 2 if func is F.conv2d else result


def subclass(layer):
    kind = type(layer)
    layer.__class__ = type("Sub", (kind,), {"forward": lambda self, *x: 2 * kind.forward(self, *x)})


def replace_forward(layer):
    layer.forward = types.MethodType(lambda self, *x: 2 * type(self).forward(self, *x), layer)


def replace_conv_forward(layer):
    layer._conv_forward = types.MethodType(lambda self, *x: 2 * nn.Conv2d._conv_forward(self, *x), layer)


def toggle_bias(layer):
    layer.bias = nn.Parameter(torch.randn(layer.out_channels, device=DEVICE)) if layer.bias is None else None


def dilate(layer):
    layer.dilation, layer.padding = (2, 2), (2 * layer.padding[0],) * 2


def widen(layer):
    size = layer.kernel_size[0] + 2
    layer.weight = nn.Parameter(F.pad(layer.weight.detach(), (1, 1, 1, 1), value=0.01))
    layer.kernel_size, layer.padding = (size, size), (size // 2, size // 2)


def attribute_weight(layer):
    """As DataParallel's replicas and FSDP hold theirs."""
    weight = layer.weight.detach()
    del layer.weight
    layer.weight = 2 * weight


def subclass_weight(layer):
    attribute_weight(layer)
    layer.weight = layer.weight.as_subclass(Halving)


def doubled(first, *rest):
    return tree_map_only(torch.Tensor, lambda x: 2 * x, first), *rest


# Each changes a layer in place, or returns another for its place.
ANY_LAYER = {
    "forward hook": lambda x: x.register_forward_hook(lambda layer, inputs, out: 2 * out),
    "pre-hook": lambda x: x.register_forward_pre_hook(lambda layer, inputs: doubled(*inputs)),
    "backward hook": lambda x: x.register_full_backward_hook(lambda layer, grads, _: doubled(*grads)),
    "backward pre-hook": lambda x: x.register_full_backward_pre_hook(lambda layer, grads: doubled(*grads)),
    "replaced forward": replace_forward,
    "subclass": subclass,
    "adapter": Adapted,
}
CONVOLUTION = {
    "pruning": lambda x: prune.l1_unstructured(x, "weight", 0.3),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "replaced _conv_forward": replace_conv_forward,
    "bias": toggle_bias,
    "padding_mode": lambda x: setattr(x, "padding_mode", "circular"),
    "dilation": dilate,
    "kernel size": widen,
    "tensor subclass": subclass_weight,
}
FOLDED = {
    "parametrisation": lambda x: parametrize.register_parametrization(x, "weight", Doubled()),
    "parametrised weight_norm": parametrizations.weight_norm,
    "parametrised spectral_norm": parametrizations.spectral_norm,
    "weight as an attribute": attribute_weight,
}
CHANGES = ANY_LAYER | CONVOLUTION | FOLDED


def changed(case, change, *names):
    """The reference and the fast module, each with its own layers, and the change made after `fuse`."""
    both = copy.deepcopy(case.reference), pixie_fast.fuse(copy.deepcopy(case.reference))
    for module in both:
        torch.manual_seed(1)
        for name in names:
            if isinstance(new := change(module.get_submodule(name)), nn.Module):
                module.set_submodule(name, new)
    return both


def compare(case, eager, fast, note=""):
    assert_close_together(*(outputs_and_gradients(x, *case.inputs.values()) for x in (fast, eager)), note)


def layers(module, change):
    """The names of those to which `change` applies."""
    kind = nn.Module if change in ANY_LAYER else nn.Conv2d
    return [name for name, x in module.named_modules() if name and isinstance(x, kind) and type(x) is not nn.ModuleList]


def skeleton():
    """The model with only the steps between its blocks. Those are tested above."""
    case = tiny(1, 64, 64, depth=0)
    for scale in case.reference.scales:
        scale.denoise = nn.ModuleList([Doubled()])
        del scale.merge[1:], scale.down[2:]
    return case


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("block", BLOCKS)
def test_each_layer_of_a_block(block, change):
    case = BLOCKS[block]().to(DEVICE)
    with pixie_fast.backend("torch"):
        for name in layers(case.reference, change):
            compare(case, *changed(case, CHANGES[change], name), name)


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_on_the_kernels(change, launches):
    """It leaves them, unless the weight can be had."""
    case = BLOCKS["layer_norm_gdfn"]().to(DEVICE)
    compare(case, *changed(case, CHANGES[change], "ffn.dwconv"))
    assert bool(launches) == (change in FOLDED)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_layers_between_the_blocks(backend, change, plain_between):
    """One layer of each step at a time."""
    case = skeleton()
    for names in (
        ["stem", "prompt", "scales.1.down.0", "scales.2.merge.0", "fusion.conv1"],
        ["scales.1.down.1", "scales.2.up", "scales.1.embed.conv3"],
        ["fusion.conv2"],
        *([["fusion"], ["scales.0.up"]] if change in ANY_LAYER else []),
        *([["scales.1"]] if change in ANY_LAYER and change != "adapter" else []),
    ):
        with pixie_fast.backend(backend):
            compare(case, *changed(case, CHANGES[change], *names), names)


def test_the_compiled_steps_between_the_blocks():
    """On the kernels they have forms of their own. One `down` has a hook."""
    torch.compiler.reset()
    case = skeleton()
    eager, fast = changed(case, CHANGES["forward hook"], "scales.1.down.0")
    fast.compile(fullgraph=True, backend="eager")
    with pixie_fast.backend("triton"):
        compare(case, eager, fast)


@pytest.mark.parametrize("change", ["forward hook", "adapter", "pruning", "kernel size", "parametrised spectral_norm"])
def test_the_prompt(change):
    """The reference calls it once for each scale."""
    case = tiny(1, 64, 128, depth=1, denoise=False, attention=False)
    compare(case, *changed(case, CHANGES[change], "prompt"))


@pytest.mark.parametrize(
    ("block", "change"),
    [
        ("dppb", lambda x: setattr(x, "attn", None)),
        ("dppb", lambda x: setattr(x, "smooth", None)),
        ("dppb", lambda x: setattr(x.attn, "mdta", nn.Identity())),
        ("denoising_block", lambda x: setattr(x, "norm1", nn.GroupNorm(1, 8).to(DEVICE))),
        ("denoising_block", lambda x: setattr(x.ffn.dwconv, "padding", "same")),
        ("denoising_block", lambda x: setattr(x.ffn, "dwconv", nn.Conv2d(42, 42, 3, 1, 1, bias=False).to(DEVICE))),
        ("denoising_block", lambda x: parametrize.register_parametrization(x.attn, "temperature", Doubled())),
        ("mrpe", lambda x: setattr(x.mix, "stride", (2, 2))),
        ("mrpe", lambda x: setattr(x.mix, "padding", (1, 1))),
    ],
)
def test_other_changes_to_a_block(block, change):
    case = BLOCKS[block]().to(DEVICE)
    compare(case, *changed(case, lambda x: change(x) and None, ""))


def test_attention_with_channels_pruned_away():
    def narrow(attn):
        attn.qkv, attn.qkv_dwconv = reference.layers.conv(8, 12, 1), reference.layers.dwconv(12)
        attn.project_out = reference.layers.conv(4, 8, 1)
        attn.to(DEVICE)

    case = BLOCKS["layer_norm_mdta"]().to(DEVICE)
    compare(case, *changed(case, narrow, "attn"))


def test_scales_of_unequal_depth():
    case = skeleton()
    compare(case, *changed(case, lambda denoise: denoise.append(Doubled()), "scales.0.denoise"))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_global_hooks_see_the_same_calls(kind):
    case, logs = tiny(1, 64, 64, depth=1), []
    for module in (case.reference, case.fast()):
        logs.append([])
        with getattr(every_module, f"register_module_{kind}")(lambda layer, *_: logs[-1].append(type(layer).__name__)):
            outputs_and_gradients(module, *case.inputs.values())
    assert logs[0] == logs[1] and len(logs[0]) > 100


@pytest.mark.parametrize(("kind", "method"), [(nn.Conv2d, "_conv_forward"), (reference.GDFN, "forward")])
def test_a_patched_class(kind, method, monkeypatch):
    original, case = getattr(kind, method), BLOCKS["denoising_block"]().to(DEVICE)
    monkeypatch.setattr(kind, method, lambda *arguments: 2 * original(*arguments))
    compare(case, case.reference, case.fast())


def test_only_the_touched_block_leaves_and_only_for_that_long(refusals):
    case = tiny(1, 64, 64, depth=2)
    fast = case.fast()
    with fast.scales[1].blocks[0].ffn.fc1.register_forward_hook(lambda *_: None), torch.no_grad():
        fast(*case.inputs.values())
    with fast.scales[1].blocks[0].register_forward_hook(lambda *_: None), torch.no_grad():
        fast(*case.inputs.values())
    assert refusals == [fast.scales[1].blocks[0]]


@pytest.mark.parametrize("name", ["", ".ffn.dwconv"])
@pytest.mark.parametrize("change", ["forward hook", "subclass"])
def test_a_large_image_does_not_go_round_a_changed_block(name, change, launches, plain_between, monkeypatch):
    """Its untouched blocks run as two ops, without being called."""
    monkeypatch.setattr(pixie_fast.model.stream, "LARGE", 0)
    monkeypatch.setattr(pixie_fast.model.blocks, "denoising_block", pixie_fast.portable.denoising_block)
    halves = []
    for op in ("layer_norm_mdta", "layer_norm_gdfn"):
        twin = getattr(reference.functional, op)
        monkeypatch.setattr(pixie_fast.ops, op, lambda *x, twin=twin: halves.append(twin) or twin(*x))
    case = tiny(1, 64, 64, depth=0)
    compare(case, *changed(case, CHANGES[change], f"scales.1.denoise.0{name}"))
    assert len(halves) == 10


def test_changes_made_before_fuse():
    case = skeleton()
    eager = changed(case, CHANGES["pruning"], "scales.1.embed.mix")[0]
    eager.scales[0].embed.register_forward_hook(lambda layer, inputs, out: 2 * out)
    replace_forward(eager.scales[2].embed)
    eager.gain = nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(eager, "gain", Doubled())
    fast = pixie_fast.fuse(eager)
    compare(case, eager, fast)
    assert type(fast.scales[0].embed) is pixie_fast.MRPE


def test_a_hook_under_torch_compile():
    torch.compiler.reset()
    case = BLOCKS["denoising_block"]().to(DEVICE)
    eager, fast = changed(case, CHANGES["forward hook"], "attn.qkv")
    fast.compile(fullgraph=True, backend="eager")
    compare(case, eager, fast)
