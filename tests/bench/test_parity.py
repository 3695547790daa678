"""The parity rule rejects wrong results."""

import pytest
import torch

from bench import cases
from bench.parity import MODES, check, evaluate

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
