"""The forms that the steps between the blocks take on the kernels when they need gradients."""

import pytest
import torch

import pixie_fast
from bench import cases, traffic
from pixie_fast import reference
from pixie_fast.model import prompts
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE
from .test_parity import tiny
from .test_promise import CHANGES, changed, compare


@pytest.fixture
def plain_dppb(monkeypatch, launches, plain_between):
    """Its kernels have their own tests, and are slow in the interpreter. Lists the storage of each modulation."""
    storages = []

    def dppb(x, m, weights):
        storages.append(m.untyped_storage())
        return reference.functional.dppb(x, m, weights)

    monkeypatch.setattr(pixie_fast.ops, "dppb", dppb)
    return storages


@pytest.mark.parametrize("mode", ["fp32", "autocast-bf16"])
def test_a_scales_modulations_are_one_product(mode, plain_dppb):
    check(tiny(1, 64, 64, depth=2, denoise=False), MODES[mode])
    assert len(plain_dppb) == 2 * len({x.data_ptr() for x in plain_dppb}) > 0


@pytest.mark.parametrize(
    ("change", "name"), [("forward hook", "blocks.1"), ("parametrised spectral_norm", "blocks.0.modulation")]
)
def test_a_changed_block_among_them(change, name, plain_dppb):
    case = tiny(1, 64, 64, depth=2, denoise=False)
    compare(case, *changed(case, CHANGES[change], f"scales.1.{name}"))


@pytest.mark.parametrize("factor", [2, 4])
def test_shrunk_is_the_resize(factor):
    x = torch.randn(2, 3, 8, 12, device=DEVICE)
    torch.testing.assert_close(prompts.shrunk(x, factor), reference.model.resize(x, (8 // factor, 12 // factor)))


def test_backward_copies_and_adds_no_map_but_the_concatenation():
    """Traced as `train` runs, where torch's resize would index."""
    with torch.device("meta"):
        case = cases.model(1, 256, 256)
    backward = traffic.trace(case, MODES["bf16"]).backward
    copies = [x for x in backward if x.name in ("aten.add", "aten.clone", "aten.copy_", "layout copy")]
    assert [x.bytes // 256**2 for x in copies if x.bytes > 48 * 256**2] == [128, 128, 128]
    assert not [x for x in backward if "index" in x.name]
