"""The parity rule: outputs and gradients against the reference in float64. docs/testing.md states it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import Case

Results = dict[str, Tensor]
FP32_BOUND = 1e-5
FEW = 64  # in an op, a gradient with fewer elements is judged together with all the others
LARGEST = 4  # the largest error, relative to the largest value, may be this many times the bound
LOOSEST = 0.5  # of any bound. A zeroed gradient has an error of 1, and a negated one of 2
CLEAR = 8  # standard deviations from zero, at which `conditioned` puts a gradient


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


def noise(shape: torch.Size) -> Tensor:
    return exact_in_16_bits(torch.randn(shape, generator=torch.Generator().manual_seed(1)))


def exact_in_16_bits(x: Tensor) -> Tensor:
    return x.mul(32).round().div(32)


@torch.no_grad()
def conditioned(case: Case, names: Iterable[str]) -> Case:
    """`case` with a `grad_output` for which the gradients of these parameters are far from zero.

    A gradient of a few elements is a sum that noise can cancel, and then rounding hides even its sign. The least change
    of the noise that prevents it lies along the output's derivatives by those parameters.
    """
    exact, slopes = case.to(torch.float64), []
    out = exact.reference(*exact.inputs.values())
    for parameter in map(exact.reference.get_parameter, names):
        parameter.add_(1e-4)
        slopes.append(F.normalize((exact.reference(*exact.inputs.values()) - out).flatten().cpu(), dim=0))
        parameter.sub_(1e-4)
    basis, grad = torch.stack(slopes), noise(out.shape).double().flatten()
    grad += torch.linalg.pinv(basis) @ (CLEAR - basis @ grad)
    return replace(case, grad_output=exact_in_16_bits(grad).view(out.shape))


def evaluate(case: Case, mode: Mode, *, fast: bool, backward: bool = True) -> Results:
    """The output and every gradient, for a fixed random `grad_output` that is exact in every dtype."""
    module = case.fast() if fast else case.reference
    inputs = {name: x.detach().requires_grad_(backward and name not in case.frozen) for name, x in case.inputs.items()}
    with mode.multiplying(), torch.set_grad_enabled(backward):
        with mode.casting(case.device):
            out = module(*inputs.values())
        if not backward:
            return {"output": out}
        grad = noise(out.shape) if case.grad_output is None else case.grad_output
        leaves = {name: x for name, x in (*inputs.items(), *module.named_parameters()) if x.requires_grad}
        grads = torch.autograd.grad(out, list(leaves.values()), grad.to(out))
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


def judge(case: Case, mode: Mode, backward: bool, got: Results | None) -> dict[str, tuple[float, float]]:
    """Each result's error, and its bound."""
    got = got or evaluate(case, mode, fast=True, backward=backward)
    want = evaluate(case.to(torch.float64), EXACT, fast=False, backward=backward)
    fixed = mode.model_bound if case.whole_model else mode.op_bound
    eager = {} if fixed else evaluate(case, mode, fast=False, backward=backward)
    assert list(got) == list(want)
    for name, x in got.items():
        expected = (want[name].shape, eager[name].dtype if eager else mode.dtype)
        assert (x.shape, x.dtype) == expected, f"no parity: {name} is {x.shape} in {x.dtype}, not {expected}"

    got, want, eager = (groups(results, case.whole_model) for results in (got, want, eager))
    own, judged = {name: errors(x, want[name])[0] for name, x in eager.items()}, {}
    for name in want:
        if case.whole_model and name not in ("output", "all gradients"):
            bound = (100 if mode.name == "fp32" else 10) * (fixed or max(own[name], own["all gradients"]))
        else:
            bound = fixed or max(2 * own[name], FP32_BOUND)  # autocast leaves some ops in fp32
        l2, largest = errors(got[name], want[name])
        judged[name] = max(l2, largest / LARGEST), bound
    return judged


def check(case: Case, mode: Mode, *, backward: bool = True, got: Results | None = None) -> float:
    """Asserts that the fast module, or `got`, meets the rule. Returns the worst error over its bound."""
    case = case.to(mode.dtype)
    judged = judge(case, mode, backward, got)
    parameters = dict(case.reference.named_parameters())
    drowned = [name for name, (error, bound) in judged.items() if name in parameters and LOOSEST < error <= bound]
    if drowned and got is None:  # eager's own error is nearly as large, so the input is at fault
        again = judge(conditioned(case, drowned), mode, backward, None)
        judged |= {name: again[name] for name in drowned}
    shares = {name: error / min(bound, LOOSEST) for name, (error, bound) in judged.items()}
    failures = [f"{name} ({share:.3g} x its bound)" for name, share in shares.items() if not share <= 1]
    if failures:  # whatever `python -O` does to asserts
        raise AssertionError(f"no parity in {mode.name} for {len(failures)}: {', '.join(failures[:8])}")
    return max(shares.values())
