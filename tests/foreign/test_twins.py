"""The twin of someone's model does what that model does."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import pixie_fast
from bench import cases
from bench.restormer import Block, ChannelNorm, TransposedAttention
from pixie_fast.model import stream
from pixie_fast.model.trial import randomise
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE, assert_close_together, outputs_and_gradients, slow_for
from .retinexformer import GuidedBlock


def restormer(**options):
    return cases.restormer(1, 16, 24, width=4, depths=(1, 1, 1, 2), **options).to(DEVICE)


def retinexformer(*size):
    return cases.Case(randomise(GuidedBlock(8, 2)), {name: torch.randn(*size, 8) for name in ("x", "light")}).to(DEVICE)


def block_and_twin():
    block = randomise(Block(8, 2)).to(DEVICE)
    return block, pixie_fast.fuse(copy.deepcopy(block)), torch.randn(2, 8, 4, 5, device=DEVICE)


@pytest.mark.parametrize("options", [{}, {"bias_free": False, "bias": True}])
@pytest.mark.parametrize("mode", ["fp32", "autocast-bf16"])
def test_restormer_on_the_portable_path(options, mode, small_tiles):
    counts = small_tiles(1 << 12)
    with pixie_fast.backend("torch"):
        check(restormer(**options), MODES[mode])
    assert max(counts) > 1


@pytest.mark.parametrize(
    "mode", [pytest.param("fp32", marks=pytest.mark.slow), pytest.param("bf16", marks=pytest.mark.exhaustive)]
)
def test_restormer_on_the_kernels(mode, launches):
    check(restormer(), MODES[mode])
    assert launches.count("mdta_softmax_kernel") == 9


@pytest.mark.parametrize("mode", slow_for(["fp32", "autocast-bf16"], "autocast-bf16"))
def test_retinexformer_on_the_kernels(mode, launches):
    case = retinexformer(1, 3, 5)
    check(case, MODES[mode])
    assert {"gdfn_fwd_kernel", "gdfn_planar_kernel"} & set(launches)
    assert pixie_fast.fusion_report(case.fast()) == {
        "attention": "only the portable path has this attention",
        "network": None,
    }


@pytest.mark.parametrize("mode", ["fp32", "autocast-bf16"])
@pytest.mark.parametrize("tile", [1 << 11, 1 << 20])
def test_retinexformer_on_the_portable_path(mode, tile, small_tiles):
    case, counts = retinexformer(2, 17, 19), small_tiles(tile)
    with pixie_fast.backend("torch"):
        check(case, MODES[mode])
        assert pixie_fast.fusion_report(case.fast()) == {"attention": None, "network": None}
    assert len(counts) == 2


def test_the_twin_shares_parameters_names_and_classes():
    model = restormer().reference
    kinds, twin = [type(x) for x in model.modules()], pixie_fast.fuse(model)
    assert [(k, id(x)) for k, x in twin.named_parameters()] == [(k, id(x)) for k, x in model.named_parameters()]
    assert list(twin.state_dict()) == list(model.state_dict())
    assert [type(x) for x in model.modules()] == kinds and all(map(isinstance, twin.modules(), kinds))
    assert list(pixie_fast.fusion_report(twin).values()) == [None] * 9


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_result_has_the_layout_that_it_had(layout):
    model = nn.Sequential(Block(8), Block(8)).to(DEVICE)
    twin, x = pixie_fast.fuse(model), torch.randn(2, 8, 4, 5, device=DEVICE).to(memory_format=layout)
    assert twin(x).stride() == twin[0](x).stride() == twin[1:](x).stride() == model(x).stride()


def test_a_large_photo_s_blocks_run_in_halves_unless_hooked(launches, monkeypatch):
    monkeypatch.setattr(stream, "LARGE", 0)
    model, x = randomise(nn.Sequential(Block(8), Block(8))).to(DEVICE), torch.randn(1, 8, 3, 4, device=DEVICE)
    model[1].register_forward_hook(lambda layer, inputs, out: -out)
    with torch.no_grad():
        torch.testing.assert_close(pixie_fast.fuse(model)(x), model(x), rtol=1e-4, atol=1e-4)
    assert launches.count("gdfn_fwd_kernel") == 2


def doubled(self, q, k):
    return TransposedAttention.weigh(self, q, k) * 2


def with_other_heads(block):
    block.attention.heads, block.attention.temperature = 4, nn.Parameter(torch.ones(4, 1, 1, device=DEVICE))


CHANGES = {  # and whether the block stays fused
    "an attribute": (lambda x: setattr(x.first_norm, "eps", 0.1), False),
    "an attribute that was None": (lambda x: setattr(x.first_norm, "bias", x.second_norm.weight), False),
    "a method": (lambda x: setattr(x.attention, "weigh", doubled.__get__(x.attention)), False),
    "a hook": (lambda x: x.network.register_forward_hook(lambda layer, inputs, out: 2 * out), False),
    "a layer swapped": (lambda x: setattr(x, "second_norm", nn.Identity()), False),
    "a layer added": (lambda x: x.network.features.append(nn.Tanh()), False),
    "a convolution": (lambda x: setattr(x.network.features[1], "padding_mode", "reflect"), False),
    "the heads": (with_other_heads, False),
    "a hook on the block": (lambda x: x.register_forward_hook(lambda layer, inputs, out: 2 * out), True),
    "a parametrisation": (lambda x: parametrizations.spectral_norm(x.network.output), True),
    "new values": (lambda x: x.attention.temperature.data.mul_(3), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_fuse(name, small_tiles):
    (change, stays), (block, twin, x) = CHANGES[name], block_and_twin()
    for module in (block, twin):
        torch.manual_seed(1)
        change(module)
    sweeps = small_tiles(1 << 20)
    with pixie_fast.backend("torch"):
        assert (pixie_fast.fusion_report(twin)[""] is None) == stays
        assert_close_together(outputs_and_gradients(twin, x), outputs_and_gradients(block, x))
    assert bool(sweeps) == stays


@pytest.mark.parametrize(("kind", "name", "value"), [(ChannelNorm, "eps", 0.1), (Block, "forward", lambda self, x: -x)])
def test_a_change_of_a_class_reaches_the_twin_and_its_pickle(kind, name, value, monkeypatch):
    block, twin, x = block_and_twin()
    saved = pickle.dumps(twin)
    for same in (pickle.loads(saved), copy.deepcopy(twin)):
        assert pixie_fast.fusion_report(same) == {"": None} and torch.equal(same(x), twin(x))
    monkeypatch.setattr(kind, name, value)
    assert torch.equal(twin(x), block(x)) and torch.equal(pickle.loads(saved)(x), block(x))


@pytest.mark.parametrize("first", ["fuse", "adapt"])
def test_lora_is_folded_in(first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, target_modules=["output"], init_lora_weights=False), model
        )

    block, twin, x = block_and_twin()
    block = adapted(block)
    twin = adapted(twin) if first == "fuse" else pixie_fast.fuse(block)
    assert pixie_fast.fusion_report(twin) == {"": None}
    assert_close_together(outputs_and_gradients(twin, x), outputs_and_gradients(block, x))


def test_other_arguments_go_to_the_block_s_own_forward():
    class Skipping(Block):
        def forward(self, x, skip=False):
            return x if skip else super().forward(x)

    twin, x = pixie_fast.fuse(Skipping(8)), torch.randn(1, 8, 3, 3)
    assert twin(x, True) is x and twin(x, skip=True) is x and torch.equal(twin(x=x), twin(x))
    with pytest.raises(RuntimeError, match="size of tensor"):
        twin(x[:, :7])


def test_a_wrapper_that_calls_the_original_is_reported():
    report = pixie_fast.fusion_report(pixie_fast.fuse(torch.compile(Block(8))))
    assert "`forward` replaced" in report["_orig_mod"]


@pytest.mark.parametrize("backend", slow_for(["torch", "triton"], "triton"))
@pytest.mark.parametrize("name", slow_for(["restormer", "retinexformer"], "retinexformer"))
def test_torch_compile_has_no_break(name, backend):
    row = cases.Case(randomise(nn.Sequential(Block(8, 2, bias=True))), {"x": torch.randn(2, 8, 4, 5)})
    case = row.to(DEVICE) if name == "restormer" else retinexformer(1, 4, 5)
    torch.compiler.reset()
    with pixie_fast.backend(backend):
        compiled = torch.compile(case.fast(), fullgraph=True, backend="aot_eager")
        got = outputs_and_gradients(compiled, *case.inputs.values())
    got = {name if isinstance(name, int) else name.removeprefix("_orig_mod."): x for name, x in got.items()}
    assert_close_together(got, outputs_and_gradients(case.reference, *case.inputs.values()))


def test_transforms_take_plain_operators():
    block, twin, x = block_and_twin()
    torch.testing.assert_close(torch.export.export(twin, (x,)).module()(x), block(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.func.jvp(m, (x,), (x.flip(0),)) for m in (twin, block)), rtol=1e-3, atol=1e-3)
