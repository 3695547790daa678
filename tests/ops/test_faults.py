"""The faults that users of kernel libraries hit, for every op."""

import copy
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import pixie_fast
from bench import cases, traffic
from pixie_fast.ops import pixel_block
from pixie_fast.tuning.parity import MODES, check, evaluate

from ..support import (
    DEVICE,
    PATCHED,
    SMALL,
    assert_close_together,
    assert_same,
    every_op,
    outputs_and_gradients,
    slow_for,
    small,
)

FP32 = MODES["fp32"]
TRAINING_OPS = ("down", "gelu_conv", "lpips_distance", "bias_relu", "bias_relu_pool")  # see test_training_kernels.py


def sliced(x):
    whole = x.new_zeros(x.shape[0], x.shape[1] + 5, x.shape[2] + 1, 2 * x.shape[3])
    return whole[:, 3:-2, 1:, ::2].copy_(x)


def channel_slice(layout):
    return lambda x: torch.cat([x, x, x], dim=1).contiguous(memory_format=layout)[:, x.shape[1] : 2 * x.shape[1]]


def misaligned(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2).copy_(x)


LAYOUTS = {
    "planar": torch.Tensor.contiguous,
    "sliced": sliced,
    "planar channel slice": channel_slice(torch.contiguous_format),
    "channels-last channel slice": channel_slice(torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "misaligned": misaligned,
}


def leaves_of(case):
    """The fast module, its inputs, and everything that takes a gradient."""
    module, inputs = case.fast(), [x.detach().requires_grad_() for x in case.inputs.values()]
    return module, inputs, [*inputs, *module.parameters()]


@every_op
def test_any_strides_and_nothing_is_written_to(op, launches):
    case = small(op, batch=1 if op == "dppb" else 2)
    for parameter in case.reference.parameters():
        parameter.data = torch.stack([parameter.data] * 2, dim=-1)[..., 1]
    for name, layout in LAYOUTS.items():
        inputs = [layout(x).requires_grad_() for x in case.inputs.values()]
        leaves = [*inputs, *case.reference.parameters()]
        want = case.reference(*inputs)
        grad = layout(torch.randn_like(want))
        before = [x.clone() for x in (grad, *leaves)]
        got = case.fast()(*inputs)
        got, want = (torch.cat([t.flatten() for t in (y, *torch.autograd.grad(y, leaves, grad))]) for y in (got, want))
        assert (got - want).abs().max() <= 1e-5 * want.abs().max(), name
        assert all(map(torch.equal, before, (grad, *leaves))), name


@every_op
@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_empty_batch(op, mode, launches):
    check(small(op, batch=0), MODES[mode])


@every_op
def test_one_pixel_or_one_patch(op, launches):
    """With one position, q and k are signs and their gradients are rounding noise, so all are judged together."""
    side = 16 if op in PATCHED else 1
    case = cases.CASES[op](1, side, side, 8).to(DEVICE)
    got, want = evaluate(case, FP32, fast=True), evaluate(case.to(torch.float64), FP32, fast=False)
    torch.testing.assert_close(got.pop("output"), want.pop("output").float())
    got, want = (torch.cat([x.flatten() for x in results.values()]) for results in (got, want))
    assert (got - want).norm() <= 1e-5 * want.norm()


@every_op
@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_flat_image_in_fp16_is_finite(op, value, backend, launches):
    case = small(op).to(torch.float16)
    for name, parameter in case.reference.named_parameters():
        if "bias" in name:
            parameter.data.zero_()  # so that q and k are zero
    case = replace(case, inputs={name: torch.full_like(x, value) for name, x in case.inputs.items()})
    with pixie_fast.backend(backend):
        results = evaluate(case, MODES["fp16"], fast=True)
    assert all(x.isfinite().all() for x in results.values())


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_sums_of_squares_do_not_overflow_in_fp16(backend, launches):
    case = cases.layer_norm_mdta(1, 8, 16, 8).to(DEVICE)
    case.reference.attn.qkv.weight.data[:16] *= 200  # each square of q and k alone is near fp16's largest value
    with pixie_fast.backend(backend):
        got = evaluate(case.to(torch.float16), MODES["fp16"], fast=True)
    for name, want in evaluate(case, FP32, fast=False).items():
        assert (got[name] - want).norm() <= 0.02 * want.norm(), name


@pytest.mark.parametrize(
    ("op", "dtype"),
    [pytest.param(op, torch.float32, marks=[pytest.mark.slow] * (op == "dppb")) for op in SMALL]
    + [pytest.param("layer_norm_mdta", torch.bfloat16, marks=pytest.mark.slow), ("layer_norm_gdfn", torch.bfloat16)],
)
def test_each_gradient_alone(op, dtype, launches):
    """With all else frozen it is unchanged, and less is launched, or less is moved, for it."""
    case = small(op).to(dtype)
    module, inputs, leaves = leaves_of(case)
    out = module(*inputs)
    grad = torch.randn_like(out)

    def moved():
        with traffic.recording() as recorded:
            torch.autograd.grad(module(*inputs), [x for x in leaves if x.requires_grad], grad)
        return sum(launch.bytes for launch in recorded)

    everything, total = torch.autograd.grad(out, leaves, grad), moved()
    for leaf, want in zip(leaves, everything, strict=True):
        for x in leaves:
            x.requires_grad_(x is leaf)
        assert moved() < total
        torch.testing.assert_close(torch.autograd.grad(module(*inputs), leaf, grad)[0], want)


@every_op
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "frozen"])
def test_nothing_is_saved_without_gradients(op, mode, launches):
    case, saved = small(op), []
    case.reference.requires_grad_(mode != "frozen")
    context = torch.enable_grad if mode == "frozen" else getattr(torch, mode)
    with context(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        out = case.fast()(*case.inputs.values())
    assert launches and not saved and not out.requires_grad


@every_op
def test_results_repeat_bit_for_bit(op, launches):
    """Through `retain_graph`, `checkpoint`, `deepcopy` and pickling."""
    case = small(op) if DEVICE.type == "cpu" else cases.CASES[op](2, 256, 272).to(DEVICE, torch.bfloat16)
    module, inputs, leaves = leaves_of(case)
    out = module(*inputs)
    grad = torch.randn_like(out)
    first = dict(enumerate(torch.autograd.grad(out, leaves, grad, retain_graph=True)))
    assert_same(dict(enumerate(torch.autograd.grad(out, leaves, grad))), first)
    recomputed = checkpoint(module, *inputs, use_reentrant=False)
    assert_same(dict(enumerate(torch.autograd.grad(recomputed, leaves, grad))), first)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        launches.clear()
        assert torch.equal(twin(*inputs), out) and launches


@every_op
def test_second_derivative_is_refused(op, launches):
    module, inputs, leaves = leaves_of(small(op))
    grads = torch.autograd.grad(module(*inputs).square().sum(), leaves, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{op} has no second derivative"):
        sum(grad.square().sum() for grad in grads).backward()


@every_op
def test_backward_runs_where_forward_did(op, launches):
    module, inputs, _ = leaves_of(small(op))
    on_triton = module(*inputs)
    with pixie_fast.backend("torch"):
        portable = module(*inputs)
    launches.clear()
    portable.sum().backward()
    assert not launches
    with pixie_fast.backend("torch"):
        on_triton.sum().backward()
    assert launches


@pytest.mark.parametrize("op", slow_for(SMALL, "dppb"))
def test_opcheck(op, launches):
    """Of the op and of its backward, on the arguments that they really get."""
    module, inputs, leaves = leaves_of(small(op))
    calls = []
    original = torch.library.CustomOpDef.__call__
    with mock.patch.object(torch.library.CustomOpDef, "__call__", lambda *args: calls.append(args) or original(*args)):
        torch.autograd.grad(module(*inputs).sum(), leaves, create_graph=True)  # or backward goes round the dispatcher
    assert len(calls) == 2
    for (registered, *arguments), differentiable in zip(calls, (True, False), strict=True):
        arguments = tree_map_only(torch.Tensor, lambda x, d=differentiable: x.detach().requires_grad_(d), arguments)
        torch.library.opcheck(registered, tuple(arguments))


def test_every_registered_op_is_covered():
    on_triton = {name for name in torch.ops.pixie_fast if not name.startswith("tiled")}
    assert {name.removesuffix("_backward") for name in on_triton} == {*SMALL, *TRAINING_OPS}


@pytest.mark.slow
@pytest.mark.parametrize("option", ["attention", "continuous"])
def test_fullgraph_of_an_ablated_dppb(option, launches):
    torch.compiler.reset()
    case = cases.dppb(1, 16, 48, 4, **{option: False}).to(DEVICE)
    (fast := case.fast()).compile(fullgraph=True, backend="aot_eager")
    assert_close_together(*(outputs_and_gradients(x, *case.inputs.values()) for x in (fast, case.reference)))
    assert launches


@every_op
def test_fullgraph_with_dynamic_shapes(op, launches):
    torch.compiler.reset()
    module = small(op).fast()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (rows, columns) in enumerate([(2, 3), (3, 5)]):
        side = 16 if op in PATCHED else 3
        case = cases.CASES[op](1, side * rows, side * columns, SMALL[op][2]).to(DEVICE)
        inputs = [x.requires_grad_() for x in case.inputs.values()]
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = compiled(*inputs)
        assert launches
        with pixie_fast.backend("torch"):
            want = module(*inputs)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    grads = (torch.autograd.grad(out.sum(), inputs) for out in (got, want))
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)


@every_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu(op, launches):
    case = small(op).to("cuda:1")
    check(case, FP32)
    assert launches and {x.device for x in evaluate(case, FP32, fast=True).values()} == {torch.device("cuda:1")}
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SMALL, "model"])
def test_cuda_graph_capture(name, launches):
    torch.use_deterministic_algorithms(False)
    module, inputs, leaves = leaves_of(cases.CASES[name](2, 64, 128).to(DEVICE))

    def step():
        out = module(*inputs)
        return out.detach(), *torch.autograd.grad(out.square().mean(), leaves)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    inputs[0].data.mul_(0.5)
    graph.replay()
    torch.testing.assert_close(captured, step(), atol=1e-4, rtol=1e-4)


def test_a_dppb_that_was_traced_without_gradients_still_has_them(launches):
    """A graph holds the op's arguments, and one of them says that it need keep nothing for backward."""
    case = cases.dppb(1, 16, 16, 4, attention=False).to(DEVICE)
    x, prompt = case.inputs.values()
    m, weights = case.reference.modulation(prompt), [*case.reference.weights[:6], *(None,) * 8]
    got, want = (torch.autograd.grad(pixel_block.forward(x, m, *weights, keep)[0], m, x)[0] for keep in (False, True))
    assert torch.equal(got, want) and want.any()
