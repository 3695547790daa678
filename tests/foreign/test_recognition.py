"""What `fuse` takes for Restormer's block, and what it must not."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pixie_fast
from bench.restormer import Block, ChannelNorm, GatedNetwork, TransposedAttention
from pixie_fast.model.trial import randomise

from ..support import assert_close_together, outputs_and_gradients

C = 8
pytestmark = pytest.mark.filterwarnings("ignore::pixie_fast.NothingToFuseWarning")


def fork(kind, path="", method="forward", **attributes):
    """Registers a block whose layer at `path` has the decorated function as a method."""

    def register(function):
        def build():
            block = Block(C, 2, bias_free=False)
            layer = block.get_submodule(path)
            layer.__class__ = type(type(layer).__name__, (type(layer),), {method: function})
            for name, value in attributes.items():
                setattr(layer, name, copy.deepcopy(value))
            return randomise(block)

        (SAME if kind is None else LOOK_ALIKES)[function.__name__] = build, kind
        return function

    return register


SAME, LOOK_ALIKES = {}, {}
ELSE, SIZES = "computes something else: a probe", "at other sizes"


@fork(ELSE, "first_norm", eps=1e-6)
def other_epsilon(self, x):
    return ChannelNorm.forward(self, x)


@fork(ELSE, "second_norm")
def unbiased_variance(self, x):
    normed = (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-5).sqrt()
    return normed * self.weight[:, None, None] + self.bias[:, None, None]


@fork(ELSE, "network")
def tanh_gelu(self, x):
    gate, value = self.features(x).chunk(2, 1)
    return self.output(F.gelu(gate, approximate="tanh") * value)


@fork(ELSE, "network")
def swapped_halves(self, x):
    value, gate = self.features(x).chunk(2, 1)
    return self.output(F.gelu(gate) * value)


@fork(ELSE, "attention", "weigh")
def softmax_over_queries(self, q, k):
    return (F.normalize(q, dim=3) @ F.normalize(k, dim=3).mT * self.temperature).softmax(2)


@fork("calls `clamp_min`", "attention", "weigh")
def other_floor(self, q, k):
    return (F.normalize(q, dim=3, eps=1e-6) @ F.normalize(k, dim=3, eps=1e-6).mT * self.temperature).softmax(3)


@fork("calls `clamp`")
def clamps_far_out(self, x):
    return Block.forward(self, x).clamp(-1e4, 1e4)


@fork("gradients", "attention", "weigh")
def stops_a_gradient(self, q, k):
    return TransposedAttention.weigh(self, q, k.detach())


@fork(SIZES, "attention")
def windows_on_large_photos(self, x):
    if x.shape[2] <= 384:
        return TransposedAttention.forward(self, x)
    return TransposedAttention.forward(self, x[:, :, :384]).mean(2, keepdim=True).expand_as(x)


@fork(SIZES, "attention", "weigh")
def samples_large_photos(self, q, k):
    step = max(1, q.shape[3] // 65536)
    return TransposedAttention.weigh(self, q[..., ::step], k[..., ::step])


@fork(SIZES, "first_norm")
def epsilon_by_dtype(self, x):
    eps = 1e-3 if x.dtype == torch.float16 else 1e-5
    return F.layer_norm(x.permute(0, 2, 3, 1), (C,), self.weight, self.bias, eps).permute(0, 3, 1, 2)


@fork("sets its attribute `attention.map`", "attention", "weigh")
def keeps_its_attention(self, q, k):
    self.map = TransposedAttention.weigh(self, q, k)
    return self.map


@fork("changes its attribute `sizes`", sizes=[])
def keeps_a_log(self, x):
    self.sizes.append(x.shape[2])
    return Block.forward(self, x)


@fork("neither its input nor a parameter", gain=torch.ones(()))
def scales_by_a_tensor(self, x):
    return Block.forward(self, x) * self.gain


@fork("other weights", gain=nn.Parameter(torch.ones(())))
def scales_by_a_parameter(self, x):
    return Block.forward(self, x) * self.gain


@fork("may change unseen", options={"gain": 1.0})
def reads_a_table(self, x):
    return Block.forward(self, x) * self.options["gain"]


@fork("draws random numbers")
def rarely_skips(self, x):
    return x if random.random() < 1e-9 or np.random.rand() < 1e-9 else Block.forward(self, x)


@fork("calls `rand")
def adds_faint_noise(self, x):
    return Block.forward(self, x) + 1e-30 * torch.rand_like(x)


@fork("writes to its input")
def works_in_place(self, x):
    return x.add_(self.attention(self.first_norm(x + 0))).add(self.network(self.second_norm(x + 0)))


@fork("does not return one map")
def returns_two(self, x):
    return Block.forward(self, x), x


@fork(None, "first_norm")
def torch_s_own_norm(self, x):
    return F.layer_norm(x.permute(0, 2, 3, 1), (C,), self.weight, self.bias).permute(0, 3, 1, 2)


@fork(None, "attention", "weigh")
def einsum(self, q, k):
    q, k = (t / t.norm(dim=3, keepdim=True).clamp(min=1e-12) for t in (q, k))
    return F.softmax(self.temperature * torch.einsum("bhip,bhjp->bhij", q, k), -1)


@fork(None, "network", unused=object(), spare=nn.Linear(2, 2))
def slices_and_spare_parts(self, x):
    both = self.features(x)
    return self.output(both[:, both.shape[1] // 2 :] * F.gelu(both[:, : both.shape[1] // 2]))


def states():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_forward(name):
    build, reason = LOOK_ALIKES[name]
    block = build()
    weights, attributes, before = copy.deepcopy(block.state_dict()), repr([vars(x) for x in block.modules()]), states()
    twin = pixie_fast.fuse(block)
    assert type(twin) is type(block) and reason in pixie_fast.fusion_report(twin)[""]
    assert states() == before and repr([vars(x) for x in block.modules()]) == attributes
    torch.testing.assert_close(block.state_dict(), weights, rtol=0, atol=0)
    x = torch.randn(2, C, 6, 5)
    with torch.no_grad():
        torch.testing.assert_close(twin(x.clone()), block(x.clone()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SAME)
def test_the_same_block_in_other_words(name):
    block, x = SAME[name][0](), torch.randn(2, C, 6, 5)
    twin = pixie_fast.fuse(block)
    assert pixie_fast.fusion_report(twin) == {"": None}
    assert_close_together(outputs_and_gradients(twin, x), outputs_and_gradients(block, x))


def test_the_part_that_a_fork_left_alone_is_fused():
    report = pixie_fast.fusion_report(pixie_fast.fuse(nn.Sequential(LOOK_ALIKES["tanh_gelu"][0](), Block(C))))
    assert {name: reason is None for name, reason in report.items()} == {
        "0": False,
        "0.attention": True,
        "0.network": False,
        "1": True,
    }
    assert str(report).startswith("2 fused, and 2 not.\nNot fused, as it computes something else")


def test_a_norm_that_centres_with_no_bias_and_a_stray_bias():
    class Half(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.network = nn.LayerNorm(C, bias=False), GatedNetwork(C, bias=False)
            self.network.features[1].bias = nn.Parameter(torch.empty(42))

        def forward(self, x):
            return x + self.network(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))

    block, x = randomise(Half()), torch.randn(2, C, 6, 5) + 1
    twin = pixie_fast.fuse(block)
    assert pixie_fast.fusion_report(twin) == {"": None}
    assert_close_together(outputs_and_gradients(twin, x), outputs_and_gradients(block, x))


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_dropout_is_fused_only_while_it_is_idle(p):
    block, x = randomise(Block(C)), torch.randn(2, C, 6, 5)
    block.network.output = nn.Sequential(block.network.output, nn.Dropout(p))
    twin = pixie_fast.fuse(block)
    for train in (lambda m: m.train(), lambda m: m.eval(), lambda m: m.eval().network.train()):
        results = []
        for module in (twin, block):
            train(module), torch.manual_seed(1)
            results.append(module(x))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        assert (pixie_fast.fusion_report(twin)[""] is None) == (not p or not block.network.training)


def test_what_a_class_does_around_forward_is_done_once():
    class Residual(GatedNetwork):
        def __call__(self, x):
            return x + super().__call__(x)

    block, x = Residual(C, bias=False), torch.randn(1, C, 3, 3)
    torch.testing.assert_close(pixie_fast.fuse(block)(x), block(x))


def test_other_padding_is_not_fused():
    block = Block(C)
    block.attention.features[1].padding_mode = "reflect"
    assert "calls `reflection_pad2d`" in pixie_fast.fusion_report(pixie_fast.fuse(block))[""]


@pytest.mark.filterwarnings("error")
def test_it_says_when_it_finds_nothing():
    with pytest.warns(pixie_fast.NothingToFuseWarning, match="Sequential. It has no block like"):
        pixie_fast.fuse(nn.Sequential(nn.Conv2d(3, 3, 1)))
    with pytest.warns(pixie_fast.NothingToFuseWarning, match="Not fused, as it computes something else"):
        pixie_fast.fuse(LOOK_ALIKES["tanh_gelu"][0]().network)
    assert pixie_fast.fusion_report(Block(C)) == {"": "it has not been through `fuse`"}
    pixie_fast.fuse(pixie_fast.fuse(Block(C)))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_caller_s_context_does_not_reach_the_probe(context):
    with context():
        assert pixie_fast.fusion_report(pixie_fast.fuse(Block(C).half())) == {"": None}
