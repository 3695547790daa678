"""What libraries do to a model: PEFT, accelerate, quantisation, DTensor and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pixie_fast
from bench import cases
from pixie_fast import ops, reference

from ..support import DEVICE, ROOT, assert_close_together, outputs_and_gradients, python
from .test_parity import tiny
from .test_promise import compare

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def with_lora(case, targets, adapters=("default",), **options):
    """PEFT's own convolution cannot wrap `down` and `up`, which shuffle their result."""
    peft = pytest.importorskip("peft")
    names = [name for name, x in case.reference.named_modules() if type(x) is nn.Conv2d and x.groups == 1]
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets or names, **options)
    for module in (copy.deepcopy(case.reference), pixie_fast.fuse(copy.deepcopy(case.reference))):
        torch.manual_seed(1)
        model = peft.get_peft_model(module, copy.deepcopy(config))
        for name in adapters[1:]:
            model.add_adapter(name, copy.deepcopy(config))
        model.base_model.set_adapter(list(adapters))
        for name, x in model.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(x, std=0.1)
        yield model


def test_lora_on_the_whole_model(refusals):
    case = tiny(1, 64, 128, depth=1)
    eager, fast = with_lora(case, None)
    compare(case, eager, fast)
    grads = outputs_and_gradients(fast, *case.inputs.values())
    assert len(grads) > 100 and all(x.any() for x in grads.values()) and not refusals


@pytest.mark.parametrize("block", ["denoising_block", "dppb"])
def test_lora_stays_on_the_kernels(block, launches, refusals):
    case = cases.CASES[block](1, *((16, 48, 4) if block == "dppb" else (4, 5, 8))).to(DEVICE)
    compare(case, *with_lora(case, None))
    assert launches and not refusals


STATES = {
    "two adapters": ({"adapters": ("default", "other")}, lambda model: None, True),
    "merged": ({}, lambda model: model.merge_adapter(), True),
    "disabled": ({}, lambda model: model.base_model.disable_adapter_layers(), True),
    "merged and disabled": ({}, lambda x: (x.merge_adapter(), x.base_model.disable_adapter_layers()), False),
    "dropout at rest": ({"lora_dropout": 0.5}, lambda model: model.eval(), True),
    "dropout at work": ({"lora_dropout": 1.0}, lambda model: model.train(), False),
    "rslora": ({"use_rslora": True}, lambda model: None, True),
    "dora": ({"use_dora": True}, lambda model: None, False),
    "bias": ({"lora_bias": True}, lambda model: None, False),
    "hooked": ({}, lambda x: x.ffn.project_in.lora_A.default.register_forward_hook(lambda _, i, out: 2 * out), False),
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("state", STATES)
def test_lora_in_each_state(state, refusals):
    (options, change, folds), case = STATES[state], cases.denoising_block(1, 4, 5, 8).to(DEVICE)
    both = list(with_lora(case, ["qkv", "project_in"], **options))
    for model in both:
        change(model)
    compare(case, *both)
    assert bool(refusals) != folds


def test_lora_under_torch_compile_and_autocast():
    torch.compiler.reset()
    case = cases.denoising_block(1, 8, 9, 8).to(DEVICE)
    (eager, fast), x = with_lora(case, None), case.inputs["x"]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, rounded = torch.compile(fast, fullgraph=True, backend="eager")(x), eager(x)
    assert got.dtype == rounded.dtype and (got - eager(x)).norm() <= 2 * (rounded - eager(x)).norm()


def test_weights_offloaded_by_accelerate():
    accelerate, case = pytest.importorskip("accelerate"), tiny(1, 64, 64, depth=1)
    fast = accelerate.cpu_offload(pixie_fast.fuse(copy.deepcopy(case.reference)), DEVICE)
    with torch.no_grad():
        assert_close_together(*({"output": x(*case.inputs.values())} for x in (fast, case.reference)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.skipif(DEVICE.type != "cpu", reason="quantised convolutions run on a CPU")
def test_dynamic_quantisation(backend, launches):
    from torch.ao import quantization
    from torch.ao.nn.quantized import dynamic

    case = cases.denoising_block(1, 8, 9, 8)
    options = {nn.Conv2d: quantization.default_dynamic_qconfig}, torch.qint8, {nn.Conv2d: dynamic.Conv2d}
    eager, fast = (quantization.quantize_dynamic(x, *options) for x in (case.reference, case.fast()))
    with pixie_fast.backend(backend), torch.no_grad():
        assert torch.equal(out := fast(case.inputs["x"]), eager(case.inputs["x"]))
    assert not torch.allclose(out, case.reference(case.inputs["x"]), atol=1e-3)


@pytest.fixture
def mesh(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    kind = dist.get_default_backend_for_device(DEVICE)
    dist.init_process_group(kind, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE.type, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_dtensor(backend, mesh):
    from torch.distributed.tensor import DTensor, Shard

    maps = torch.randn(3, 2, 8, 4, 4, device=DEVICE)
    for op in ("rms_norm_modulate", "gated_residual"):
        with pixie_fast.backend(backend):
            got = getattr(ops, op)(*(DTensor.from_local(x, mesh, [Shard(0)]) for x in maps))
        torch.testing.assert_close(got.full_tensor(), getattr(reference.functional, op)(*maps))


def check_fsdp2(case, kinds):
    """Shards the modules of these kinds, then the root. Every process has the same input, and so the same gradients."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fast, mesh = pixie_fast.fuse(copy.deepcopy(case.reference)), init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in reversed(list(fast.modules())):
        if module is fast or isinstance(module, kinds):
            fully_shard(module, mesh=mesh)
    results = []
    for module in (fast, copy.deepcopy(case.reference)):
        (out := module(*case.inputs.values())).square().sum().backward()
        grads = {name: x.grad.full_tensor() if module is fast else x.grad for name, x in module.named_parameters()}
        results.append({"output": out.detach(), **grads})
    assert_close_together(*results)


UNITS = (reference.DenoisingBlock, reference.DPPB, reference.MRPE)


@pytest.mark.parametrize("kinds", [UNITS, (reference.GDFN, reference.Fusion, reference.model.Down)])
def test_fsdp2(kinds, mesh, refusals):
    check_fsdp2(tiny(1, 64, 128, depth=1), kinds)
    assert bool(refusals) == (kinds is not UNITS)


def test_fsdp2_on_the_kernels(mesh, launches):
    case = cases.layer_norm_gdfn(1, 4, 5, 8).to(DEVICE)
    check_fsdp2(cases.Case(nn.Sequential(case.reference), case.inputs), reference.LayerNormGDFN)
    assert launches


@pytest.mark.slow
def test_fsdp2_in_two_processes(tmp_path):
    script = f"""
import torch, torch.distributed as dist, pixie_fast
from tests.model import test_libraries as tests
dist.init_process_group("gloo")
torch.manual_seed(0)
tests.check_fsdp2(tests.tiny(1, 64, 128, depth=1), (*tests.UNITS, tests.reference.Fusion))
with pixie_fast.backend("triton"):
    tests.check_fsdp2(tests.cases.denoising_block(1, 4, 5, 8), ())
open({str(tmp_path)!r} + f"/done-{{dist.get_rank()}}", "w").close()
dist.destroy_process_group()
"""
    (tmp_path / "job.py").write_text(script)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    python("-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, tmp_path / "job.py", **environment)
    assert len(list(tmp_path.glob("done-*"))) == 2
