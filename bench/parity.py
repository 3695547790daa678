"""The parity rule: outputs and gradients against the reference in float64. docs/testing.md states it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import Case

Results = dict[str, Tensor]
FP32_BOUND = 1e-5
FEW = 64  # in an op, a gradient with fewer elements is judged together with all the others
LARGEST = 4  # the largest error, relative to the largest value, may be this many times the bound


@dataclass(frozen=True)
class Mode:
    """A precision: the dtype of the weights and inputs, and how they are multiplied."""

    name: str
    dtype: torch.dtype
    autocast: torch.dtype | None = None
    op_bound: float | None = None  # None: twice the eager reference's own error in this mode
    model_bound: float | None = None

    def casting(self, device: torch.device) -> AbstractContextManager:
        return torch.autocast(device.type, self.autocast, enabled=self.autocast is not None)

    @contextmanager
    def multiplying(self) -> Iterator[None]:
        previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, self.name == "tf32"
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = previous


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32", torch.float32, None, FP32_BOUND, 1e-4),
        Mode("tf32", torch.float32, None, 2e-3, 1e-2),
        Mode("bf16", torch.bfloat16),
        Mode("fp16", torch.float16),
        Mode("autocast-bf16", torch.float32, torch.bfloat16),
        Mode("autocast-fp16", torch.float32, torch.float16),
    )
}
EXACT = Mode("fp64", torch.float64)


def evaluate(case: Case, mode: Mode, *, fast: bool, backward: bool = True) -> Results:
    """The output and every gradient, for a fixed random `grad_output` that is exact in every dtype."""
    module = case.fast() if fast else case.reference
    inputs = {name: x.detach().requires_grad_(backward and name not in case.frozen) for name, x in case.inputs.items()}
    with mode.multiplying(), torch.set_grad_enabled(backward):
        with mode.casting(case.device):
            out = module(*inputs.values())
        if not backward:
            return {"output": out}
        noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).mul(32).round().div(32)
        leaves = {name: x for name, x in (*inputs.items(), *module.named_parameters()) if x.requires_grad}
        grads = torch.autograd.grad(out, list(leaves.values()), noise.to(out))
    return {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}


def groups(results: Results, whole_model: bool) -> Results:
    """What is judged, flat and in float64."""
    flat = {name: x.detach().double().flatten() for name, x in results.items()}
    grads = [x for name, x in flat.items() if name != "output"]
    judged = {name: x for name, x in flat.items() if name == "output" or whole_model or x.numel() >= FEW}
    return judged | ({"all gradients": torch.cat(grads)} if grads else {})


def errors(got: Tensor, want: Tensor) -> tuple[float, float]:
    """The relative L2 error, and the largest error relative to the largest value."""
    if torch.equal(got, want):
        return 0.0, 0.0
    return float((got - want).norm() / want.norm()), float((got - want).abs().max() / want.abs().max())


def check(case: Case, mode: Mode, *, backward: bool = True, got: Results | None = None) -> float:
    """Asserts that the fast module, or `got`, meets the rule. Returns the worst error over its bound."""
    case = case.to(mode.dtype)
    got = got or evaluate(case, mode, fast=True, backward=backward)
    want = evaluate(case.to(torch.float64), EXACT, fast=False, backward=backward)
    fixed = mode.model_bound if case.whole_model else mode.op_bound
    eager = {} if fixed else evaluate(case, mode, fast=False, backward=backward)
    assert list(got) == list(want)
    for name, x in got.items():
        expected = (want[name].shape, eager[name].dtype if eager else mode.dtype)
        assert (x.shape, x.dtype) == expected, f"no parity: {name} is {x.shape} in {x.dtype}, not {expected}"

    got, want, eager = (groups(results, case.whole_model) for results in (got, want, eager))
    shares = {}
    for name in want:
        bound = fixed or max(2 * errors(eager[name], want[name])[0], FP32_BOUND)  # autocast leaves some ops in fp32
        if case.whole_model and name not in ("output", "all gradients"):
            overall = fixed or 2 * errors(eager["all gradients"], want["all gradients"])[0]
            bound = (100 if mode.name == "fp32" else 10) * max(bound, overall)
        l2, largest = errors(got[name], want[name])
        shares[name] = max(l2, largest / LARGEST) / bound
    failures = [f"{name} ({share:.3g} x its bound)" for name, share in shares.items() if not share <= 1]
    assert not failures, f"no parity in {mode.name}: {', '.join(failures[:8])}"
    return max(shares.values())
