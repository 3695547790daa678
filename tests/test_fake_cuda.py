"""The branches that only a GPU takes, on fake CUDA tensors: they have shapes, strides and a device, and no values."""

import sys
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from triton.runtime.jit import KernelInterface

import pixie_fast
from bench import cases, traffic
from pixie_fast.core import devices, graphs
from pixie_fast.evaluation import perceptual
from pixie_fast.kernels.common import launch
from pixie_fast.model import trial
from pixie_fast.ops import routing

from .support import SMALL, every_op, slow_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests take these branches")
FAMILY = launch.family  # which the `strict` fixture replaces
GPU = torch.device("cuda:1")
GPUS = [(9, None, torch.float16), (8, None, None), (7, "7.0", torch.bfloat16)]  # capability, ROCm, autocast


class Launches(traffic.Recorder):
    """Notes the current device at each launch."""

    def __init__(self, gpu):
        super().__init__(strict=False)
        self.gpu, self.devices = gpu, []

    def record(self, kernel, grid):
        return lambda *args, **settings: self.devices.append(self.gpu.current)


@pytest.fixture
def gpu(monkeypatch):
    """Two H100s, of which the first is current. A test may change the fields."""
    gpu = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, gcnArchName="gfx942", current=0)

    def exchange(index):
        previous, gpu.current = gpu.current, gpu.current if index < 0 else index
        return previous

    def forget():
        for cached in (routing.device_gap, FAMILY, trial.passes):
            cached.cache_clear()

    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpu.current)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: gpu.current)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: exchange(getattr(device, "index", device)))
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(launch, "family", FAMILY)
    monkeypatch.setattr(routing, "TOOLCHAIN_GAP", None)
    monkeypatch.setattr(routing, "_warned", set())
    forget()
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield gpu
    forget()


@pytest.fixture
def launches(gpu, monkeypatch):
    with Launches(gpu) as recorder:
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: recorder.record(kernel, grid))
        yield recorder.devices


def build(name, *size, **options):
    with torch.device(GPU):
        case = cases.CASES[name](*size, **options)
    return case.fast(), list(case.inputs.values())


def small_model(*size, width=8):
    model, inputs = build("model", *size, width=width, token_dim=8)
    for scale in model.scales:
        del scale.blocks[1:], scale.denoise[1:], scale.merge[1:], scale.down[2:]
    return model, inputs


@every_op
def test_every_launch_selects_the_tensors_device(op, gpu, launches):
    """Autograd's engine needs a real GPU, so the op's backward node is called by hand."""
    module, inputs = build(op, 1, *SMALL[op])
    out = module(*(x.requires_grad_() for x in inputs))
    forward, extras = len(launches), len(out.grad_fn._input_metadata) - 1
    with torch.no_grad():
        grads = out.grad_fn.apply(torch.empty_like(out), *[None] * extras)
    assert 0 < forward < len(launches) and set(launches) == {GPU.index} and gpu.current == 0
    assert {x.device for x in (out, *grads) if x is not None} == {GPU}


def test_a_launch_on_the_current_device_switches_nothing(gpu, launches, monkeypatch):
    gpu.current = GPU.index
    module, inputs = build("bias_gelu", 1, *SMALL["bias_gelu"])
    monkeypatch.delattr(torch.cuda, "device_of")
    module(*inputs)
    assert launches == [GPU.index]


@pytest.mark.parametrize("kind", slow_for(GPUS, *GPUS[1:]))
def test_the_model_takes_the_kernels_unasked(kind, gpu, launches, monkeypatch):
    gpu.major, hip, dtype = kind
    monkeypatch.setattr(torch.version, "hip", hip)
    model, inputs = small_model(1, 70, 100)
    with torch.no_grad(), torch.autocast("cuda", dtype) if dtype else nullcontext():
        out = model(*inputs)
    assert (out.shape, out.device, out.dtype) == (inputs[0].shape, GPU, torch.float32)
    assert len(launches) > 20 and devices.has_bf16(GPU)


def test_a_captured_model_forks_and_joins_its_streams(gpu, launches, monkeypatch):
    waits, work = [], [0, 0, 0]
    streams = [SimpleNamespace(number=n, wait_stream=lambda x, n=n: waits.append((n, x.number))) for n in range(3)]

    @contextmanager
    def on(stream):
        before = len(launches)
        yield
        work[stream.number] += len(launches) - before

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams[0])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(graphs, "branch_stream", lambda trunk, number: streams[number])
    model, inputs = small_model(1, 64, 64)
    with torch.no_grad():
        model(*inputs)
        direct = len(launches)
        assert not waits
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        model(*inputs)
    assert all(work) and len(launches) == 2 * direct
    assert waits == [(1, 0), (0, 1), (1, 0), (2, 0), (0, 1), (0, 2)]


LACKS = {
    "compute capability 8.0": lambda gpu, patch: patch.setattr(gpu, "major", 7),
    "Triton is not installed": lambda gpu, patch: patch.setattr(routing, "HAS_TRITON", False),
    "a C compiler": lambda gpu, patch: patch.setenv("PATH", ""),
    "name one in CC": lambda gpu, patch: patch.setenv("CC", "no-such-compiler"),
    "Python.h": lambda gpu, patch: (
        patch.setenv("CC", sys.executable),
        patch.setattr(routing, "sysconfig", SimpleNamespace(get_path=lambda *_: "nowhere")),
    ),
}


@pytest.mark.parametrize("lack", slow_for(LACKS, "Triton is not installed", "name one in CC", "Python.h"))
def test_a_gpu_that_the_kernels_cannot_use(lack, gpu, launches, monkeypatch):
    """It runs the very operators of the portable path, and so in its memory, with one warning."""
    for name in ("CC", "CPATH"):
        monkeypatch.delenv(name, raising=False)
    LACKS[lack](gpu, monkeypatch)
    monkeypatch.setattr(routing, "TOOLCHAIN_GAP", routing.find_toolchain_gap())
    (model, inputs), logs = small_model(1, 64, 64), []
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for choice in (trial.checked_backend(model), pixie_fast.backend("torch")):
            with choice, traffic.Recorder(strict=False) as recorder:
                model(*inputs)
            logs.append(recorder.launches)
    (message,) = [str(x.message) for x in caught if x.category is pixie_fast.PortablePathWarning]
    assert lack in message and not launches and logs[0] == logs[1] != []
    with pixie_fast.backend("triton"), pytest.raises(NotImplementedError, match=lack):
        model(*inputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pixie_fast.PortablePathWarning")
def test_a_t4_keeps_the_memory_bound(gpu):
    gpu.major = 7
    model, inputs = small_model(1, 2001, 2001, width=32)
    with torch.no_grad(), traffic.Allocations() as allocations:
        model(*inputs)
    assert 256 <= allocations.peak / 2001**2 <= 512


def test_the_trial_names_the_gpu_and_the_autocast(gpu, monkeypatch):
    subjects = []
    monkeypatch.setattr(trial, "find_fault", lambda x: subjects.append(trial.describe(x)))
    model = small_model(1, 64, 64)[0]
    for gpu.name in ("H100", "H100", "A100"):
        trial.passes.cache_clear()
        with torch.autocast("cuda", torch.float16), trial.checked_backend(model):
            assert not routing.is_chosen()
    assert [(x["device"], x["autocast"]) for x in subjects] == [("H100", "torch.float16"), ("A100", "torch.float16")]


def test_enhance_leaves_a_tensor_on_its_gpu(gpu, launches, monkeypatch):
    from pixie_fast.enhancing import api

    with torch.device(GPU):
        model, loaded = pixie_fast.PixIE(width=8, denoise=False, dppb=False), []
    monkeypatch.setattr(api, "cached", lambda source, device, version: loaded.append(device) or model)
    monkeypatch.setattr(trial, "find_fault", lambda trial: None)
    monkeypatch.setattr(FakeTensor, "__bool__", lambda finite: True, raising=False)
    out = pixie_fast.enhance(torch.empty(3, 20, 30, dtype=torch.uint8, device=GPU))
    assert (out.device, out.dtype, loaded) == (GPU, torch.uint8, [GPU]) and launches


def test_portable_lpips_runs_whole(gpu):
    a, weight = torch.empty(2, 64, 512, 512, device=GPU), torch.empty(64, device=GPU)
    with pixie_fast.backend("torch"), traffic.Recorder(strict=False) as recorder:
        assert perceptual.distance(a, a, weight).shape == (2,)
    assert max(x.bytes for x in recorder.launches) >= a.nbytes


def test_what_the_commands_choose(gpu, monkeypatch):
    from pixie_fast.enhancing import engine, pipeline
    from pixie_fast.training import processes, run

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.choose() == GPU and pipeline.batch_pixels(GPU) > 1920 * 1080 and run.default_workers(GPU) >= 1
    with processes.join(GPU):
        assert gpu.current == 1
    chooser, photo = engine.Engine(small_model(1, 64, 64)[0]), torch.empty(1, 3, 8, 8, dtype=torch.uint8)
    assert chooser.dtypes_for(photo) == [torch.float16]
    gpu.major = 7
    assert chooser.dtypes_for(photo) == [torch.float32]
