"""The kernels run on the GPU where there is one, and otherwise in Triton's interpreter, made strict."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before pixie_fast or Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

sys.modules["kernels"] = None  # transformers, which PEFT imports, would take that folder for Hugging Face's package

from triton.runtime.jit import KernelInterface

import pixie_fast
from pixie_fast.kernels.common import launch, partial_sums
from pixie_fast.model import trial
from pixie_fast.ops import routing
from pixie_fast.portable import tiles
from pixie_fast.reference import hub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=5, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    from bench import interpreter

    interpreter.install()


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::pixie_fast.PortablePathWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """Seeded, with exact fp32, and with NaN in every `torch.empty` so that a value that no kernel wrote shows."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not torch.cuda.is_available():
        monkeypatch.setattr(launch, "family", lambda device: "hopper")  # its tiles, and TF32
        monkeypatch.setattr(partial_sums, "LONG", 1 << 9)  # fewer programs to interpret
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def launches(monkeypatch):
    """Selects the Triton backend, and lists the name of each kernel that is then launched."""
    names = []
    original = KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.fn.__name__)
        return original(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    with pixie_fast.backend("triton"):
        yield names


@pytest.fixture(autouse=True, scope="session")
def own_verdicts(tmp_path_factory):
    """The user's verdicts on the kernels are neither read nor written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXIE_FAST_CACHE", str(tmp_path_factory.mktemp("verdicts")))
        yield


@pytest.fixture
def first_use(tmp_path, monkeypatch):
    """The device takes the kernels by default, and has no verdict on them. Returns the folder for those."""
    monkeypatch.setenv("PIXIE_FAST_CACHE", str(tmp_path / "verdicts"))
    if not torch.cuda.is_available():
        monkeypatch.setattr(routing, "KERNEL_DEVICES", ("cpu",))
        monkeypatch.setattr(trial, "SHAPE", (1, 3, 20, 30))
    trial.passes.cache_clear()
    yield tmp_path / "verdicts"
    trial.passes.cache_clear()


@pytest.fixture
def one_thread():
    """On several threads, torch picks a CPU's 1 x 1 convolution by size, and compiles again at its threshold."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def long_loops(monkeypatch):
    """Few programs share each sum, so that a small input takes several trips round every loop."""
    monkeypatch.setattr(launch, "MOST_PROGRAMS", 2)


@pytest.fixture
def small_tiles(monkeypatch):
    """Sets the bytes in a tile of the portable path, and lists how many tiles each sweep then takes."""
    counts, stack = [], tiles.stack

    def counted(*arguments):
        counts.append(len(result := stack(*arguments)))
        return result

    def choose(size):
        monkeypatch.setattr(tiles, "tile_bytes", lambda device: size)
        monkeypatch.setattr(tiles, "stack", counted)
        counts.clear()
        return counts

    return choose


@pytest.fixture
def random_encoders(monkeypatch):
    """Encoders are built without their download."""
    import timm

    create = timm.create_model
    monkeypatch.setattr(hub, "weights_file", lambda repository, revision: Path(revision or 40 * "0", hub.WEIGHTS))
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
