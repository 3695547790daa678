"""The parity rule rejects wrong results."""

import copy
from contextlib import nullcontext

import pytest
import torch

from bench import cases
from pixie_fast.tuning import parity
from pixie_fast.tuning.parity import MODES, check, conditioned, evaluate

from ..model.test_parity import tiny

SPOILS = {
    "one border pixel": lambda x: x[0, 0, -1, -1].add_(0.5),
    "a gain of 3%": lambda x: x.mul_(1.03),
    "a NaN": lambda x: x[0, 0, 0, 0].fill_(torch.nan),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("name", ["output", "x"])
@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_a_wrong_result_fails(spoil, name, mode):
    case, mode = cases.gated_residual(1, 256, 256, 8), MODES[mode]
    results = {key: x.clone() for key, x in evaluate(case.to(mode.dtype), mode, fast=False).items()}
    check(case, mode, got=results)
    SPOILS[spoil](results[name])
    with pytest.raises(AssertionError, match=f"no parity .*{name}"):
        check(case, mode, got=results)


@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_every_zeroed_or_negated_gradient_of_the_model_fails(mode):
    case, mode = tiny(1, 64, 128, depth=1).to(MODES[mode].dtype), MODES[mode]
    results = evaluate(case, mode, fast=False)
    for factor in (0, -1):
        spoiled = {name: x if name == "output" else factor * x for name, x in results.items()}
        with pytest.raises(AssertionError, match=f"for {len(results)}:"):  # each of them, and all together
            check(case, mode, got=spoiled)


@pytest.mark.parametrize("factor", [1, 0])
def test_a_gradient_that_rounding_drowns_is_judged_on_a_better_input(factor, monkeypatch):
    """The reference stands in for the fast model, so that its error is eager's own on every machine."""
    name, mode = "scales.0.denoise.0.attn.temperature", MODES["bf16"]
    with monkeypatch.context() as patch:
        patch.setattr(parity, "CLEAR", 0)
        patch.setattr(parity, "exact_in_16_bits", lambda x: x)
        case = conditioned(tiny(1, 64, 64, dppb=False).to(mode.dtype), [name])
    with pytest.raises(AssertionError, match=f"for 1: {name}"):
        check(case, mode, got=evaluate(case, mode, fast=False))

    def spoiled(case):
        module = copy.deepcopy(case.reference)
        module.get_parameter(name).register_hook(lambda grad: factor * grad)
        return module

    monkeypatch.setattr(cases.Case, "fast", spoiled)
    with nullcontext() if factor == 1 else pytest.raises(AssertionError, match=f"for 1: {name}"):
        check(case, mode)
