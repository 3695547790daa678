"""The kernels that only a training step runs: backward through `down` and `fusion`, and LPIPS."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import pixie_fast
from bench import cases, traffic
from pixie_fast.evaluation import perceptual
from pixie_fast.ops import convolutions, lpips
from pixie_fast.reference import functional
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE, assert_same, outputs_and_gradients
from .test_huge import reserve

modes = pytest.mark.parametrize("mode", ["fp32", "bf16"])


class Twins(torch.nn.Module):
    """A plain function of some maps and weights, and its form on the kernels."""

    def __init__(self, plain, fused, weights):
        super().__init__()
        self.forms, self.fast, self.weights = (plain, fused), False, torch.nn.ParameterList(weights)

    def forward(self, *maps):
        return self.forms[self.fast](*maps, *self.weights)


def twins(plain, fused, shape, maps, *weights, frozen=()):
    module = cases.randomise(Twins(plain, fused, [torch.empty(size) for size in weights]))
    return cases.OpCase(module, cases.maps(shape, *maps), frozen).to(DEVICE)


def down(shape, outputs):
    def joined(x, halved):
        return torch.cat([x.flatten(1), halved.flatten(1)], 1)

    def plain(x, weight):
        return joined(x, F.conv2d(x, weight, stride=2, padding=1))

    return twins(plain, lambda *x: joined(*convolutions.Down.apply(*x)), shape, "x", (outputs, shape[1], 4, 4))


def gelu_conv(shape):
    def plain(x, shift, weight, bias):
        return F.conv2d(functional.bias_gelu(x, shift), weight, bias, padding=1)

    return twins(plain, lambda *x: convolutions.gelu_conv(*x), shape, "x", shape[1], (3, shape[1], 3, 3), 3)


def distance(shape, frozen=()):
    """Features are positive, and at one pixel they are all zero."""

    def plain(a, b, weight):
        a, b = (x / (x.square().sum(1, keepdim=True) + perceptual.NORM_EPS).sqrt() for x in (a, b))
        return F.conv2d((a - b).square(), weight).mean((1, 2, 3)).to(torch.promote_types(a.dtype, torch.float32))

    case = twins(plain, perceptual.distance, shape, "ab", (1, shape[1], 1, 1), frozen=frozen)
    case.reference.requires_grad_(False).weights[0].abs_()
    case.inputs["a"].relu_()
    case.inputs["b"].relu_()[..., 0, 0] = 0 if frozen else 1
    return case


@modes
@pytest.mark.parametrize(("shape", "outputs"), [((2, 8, 14, 18), 16), ((1, 40, 2, 4), 40)])
def test_down(shape, outputs, mode, launches):
    check(down(shape, outputs), MODES[mode])
    assert launches == ["down_bwd_kernel"]


@modes
@pytest.mark.parametrize("shape", [(2, 16, 3, 70), (1, 80, 1, 2)])
def test_gelu_conv(shape, mode, launches, long_loops):
    check(gelu_conv(shape), MODES[mode])
    assert launches == ["bias_gelu_fwd_kernel", "gelu_conv_bwd_kernel", "add_partials_kernel"]


@pytest.mark.parametrize("index", range(3))
def test_gelu_conv_with_a_frozen_weight(index, launches):
    case = gelu_conv((1, 16, 2, 5))
    case.reference.weights[index].requires_grad_(False)
    check(case, MODES["fp32"])


@pytest.mark.parametrize("mode", ["fp32", "bf16", "autocast-bf16"])
@pytest.mark.parametrize(("shape", "frozen"), [((2, 64, 7, 11), "b"), ((1, 512, 3, 7), ""), ((1, 24, 2, 3), "")])
def test_lpips_distance(shape, frozen, mode, launches, long_loops):
    check(distance(shape, tuple(frozen)), MODES[mode])
    assert launches == 2 * ["lpips_distance_kernel"]


def test_lpips_distance_compiles(launches):
    torch.compiler.reset()
    case = distance((2, 16, 3, 5))
    eager, compiled = case.fast(), case.reference
    compiled.forms = [torch.compile(perceptual.distance, fullgraph=True, backend="aot_eager")]
    assert_same(*(outputs_and_gradients(x, *case.inputs.values()) for x in (compiled, eager)))
    assert len(launches) == 4


def test_lpips_distance_names_a_wrong_shape(launches):
    a = torch.ones(1, 16, 3, 5, device=DEVICE)
    with pytest.raises(ValueError, match="b must have shape"):
        perceptual.distance(a, a[..., 1:], a[0, :, 0, 0])


def test_relu_keeps_a_nan(launches):
    x = torch.tensor([torch.nan, -2, 2], device=DEVICE).view(1, 3, 1, 1)
    torch.testing.assert_close(lpips.bias_relu(x, x.new_ones(3)), F.relu(x + 1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 64, 7, 9), (2, 24, 4, 2)])
def test_pooling_breaks_ties_as_torch_does(shape, dtype, launches):
    """On small whole numbers, whose sums are exact."""
    x, bias = (torch.randint(-2, 3, size, device=DEVICE).to(dtype) for size in (shape, shape[1:2]))
    active = F.relu(x.requires_grad_() + bias[:, None, None])
    got, want = lpips.bias_relu_pool(x, bias), (active, F.max_pool2d(active, 2))
    grads = [torch.randint_like(y, 1, 9) for y in want]
    torch.testing.assert_close(*((*y, *torch.autograd.grad(y, x, grads)) for y in (got, want)), rtol=0, atol=0)


def test_the_whole_of_lpips(launches):
    module = perceptual.LPIPS(pretrained=False).to(DEVICE)
    x, target = torch.rand(2, 1, 3, 16, 18, device=DEVICE)
    loss = Twins(lambda x: module(x, target), None, [])
    got = outputs_and_gradients(loss, x)
    with pixie_fast.backend("torch"):
        want = outputs_and_gradients(loss, x)
    torch.testing.assert_close(got["output"], want["output"], rtol=1e-5, atol=0)
    assert (got[0] - want[0]).norm() <= 1e-4 * want[0].norm()
    assert [launches.count(f"lpips_{name}_kernel") for name in ("bias_relu", "pool", "distance")] == [16, 10, 10]


def test_lpips_distance_reads_each_map_once_each_way():
    with torch.device("meta"):
        case = cases.OpCase(
            Twins(None, perceptual.distance, [torch.empty(64)]), cases.maps((8, 64, 256, 256), *"ab"), "b"
        )
    case.reference.requires_grad_(False)
    trace, size = traffic.trace(case, MODES["bf16"]), 2 * case.inputs["a"].numel()
    assert [round(sum(x.bytes for x in way) / size, 2) for way in (trace.forward, trace.backward)] == [2, 3]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it needs the interpreter")
def test_last_programs_past_element_2_to_the_31():
    """The interpreter raises on an int32 overflow."""
    from bench import interpreter

    torch.use_deterministic_algorithms(False)
    empty = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16, requires_grad=True)
    x, bias = empty(3, 4001, 6000, 32).permute(0, 3, 1, 2), empty(32).detach()
    with traffic.recording() as found:
        results = [
            *convolutions.Down.apply(x, empty(64, 32, 4, 4)),
            convolutions.gelu_conv(x, bias, empty(3, 32, 3, 3), empty(3)),
            *lpips.bias_relu_pool(x, bias),
            lpips.distance(lpips.bias_relu(x, bias), x.detach(), bias, 1e-8),
        ]
        torch.autograd.grad(results, x, [torch.empty_like(y) for y in results])
    reached = set()
    for launch in (y for y in found if y.kernel is not None):
        with interpreter.last_program() as work:
            launch.kernel[launch.grid](*tree_map_only(torch.Tensor, reserve, launch.args), **launch.settings)
        reached |= {launch.name} if work.furthest_element > 2**31 else set()
    assert reached == {y.name for y in found if y.kernel is not None} - {"add_partials_kernel"}


def test_opcheck(launches):
    x, other = (x.to(DEVICE).requires_grad_() for x in cases.maps((1, 8, 4, 6), "x", "other").values())
    vector, weight = torch.randn(8, device=DEVICE), torch.randn(8, 8, 4, 4, device=DEVICE)
    half = x.detach()[:, :, :2, :3]
    for op, *arguments in [
        (convolutions.down_backward, half, weight, other.detach()),
        (convolutions.gelu_conv, x, vector, weight[:3, :, :3, :3].clone(), vector[:3].clone()),
        (lpips.distance, x, other, vector, 1e-6),
        (lpips.bias_relu, x, vector),
        (lpips.bias_relu_pool, x, vector),
    ]:
        torch.library.opcheck(op, tuple(arguments))
