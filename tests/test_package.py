"""The built package, and the examples in the docs."""

import re
import shutil
import zipfile

import pytest

from .support import DEVICE, ROOT, python

EXAMPLES = {
    f"{page.name}:{index}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_runs(example, random_encoders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(EXAMPLES[example], names)
    assert names["out"].isfinite().all()


def test_a_wheel_from_the_sdist_works_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    ignored = shutil.ignore_patterns(".*", "build", "dist", "out", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=tmp_path / "source")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"pixie_fast"}
        assert {"pixie_fast/sample.jpg", "pixie_fast/weights/model.safetensors"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    script = f"""
import pathlib, torch, pixie_fast
x = torch.rand(1, 8, 2, 2, device="{DEVICE}")
with pixie_fast.backend("triton"):
    torch.testing.assert_close(pixie_fast.ops.gated_residual(x, x, x), x + x * x)
from pixie_fast.data import images
assert images.load(pathlib.Path(pixie_fast.__file__).with_name("sample.jpg")).pixels.ndim == 3
assert pixie_fast.enhance and pixie_fast.PixIE.from_pretrained(encoder=None).config.width == 32
print(pixie_fast.kernels.__file__)
"""
    printed = python(
        "-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"), TRITON_INTERPRET=str(int(DEVICE.type == "cpu"))
    )
    assert printed.startswith(str(tmp_path / "site"))


def test_names_load_on_first_use_even_inside_torch_compile():
    script = """
import pixie_fast, torch
x = torch.rand(1, 8, 2, 2)
call = torch.compile(lambda x: pixie_fast.ops.gated_residual(x, x, x), fullgraph=True, backend="eager")
torch.testing.assert_close(call(x), x + x * x)
print([name for name in pixie_fast.__all__ if name not in getattr(pixie_fast, name).__name__], hasattr(pixie_fast, "x"))
"""
    assert python("-c", script) == "[] False\n"


def test_the_model_and_its_applications_import_without_the_file_libraries():
    script = """
import sys
sys.modules.update(dict.fromkeys(["imagecodecs", "tifffile", "pi_heif", "av", "rawpy", "psutil", "skimage"]))
import pixie_fast, pixie_fast.cli, pixie_fast.enhancing.pipeline, pixie_fast.training.run, pixie_fast.tuning.search
print(pixie_fast.enhance.__name__)
"""
    assert python("-c", script) == "enhance\n"
