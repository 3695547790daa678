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
import torch, pixie_fast
x = torch.rand(1, 8, 2, 2, device="{DEVICE}")
with pixie_fast.backend("triton"):
    torch.testing.assert_close(pixie_fast.ops.gated_residual(x, x, x), x + x * x)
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
