"""`torch.export` and `pixie-fast export`, at sizes that were not traced."""

import sys

import pytest
import torch
from torch.export import Dim

import pixie_fast
from bench.cases import randomise
from pixie_fast import reference
from pixie_fast.cli.export import export
from pixie_fast.reference.encoder import DINOV2, DINOV3

SHAPES = (1, 3, 1, 1), (1, 3, 64, 64), (3, 3, 20, 128), (1, 3, 33, 32), (1, 3, 130, 200)  # the last has too many tokens


def shallow(kind, **arguments):
    model = randomise(kind(width=8, max_prompt_tokens=40, **arguments)).eval().requires_grad_(False)
    for scale in model.scales:
        del scale.blocks[1:], scale.denoise[1:]
    return model


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (reference.PixIE, {"dppb": False, "denoise": False}),
        pytest.param(pixie_fast.PixIE, {"encoder": DINOV2}, marks=pytest.mark.slow),
        pytest.param(pixie_fast.PixIE, {"encoder": DINOV3}, marks=pytest.mark.slow),
    ],
)
def test_one_program_takes_every_batch_and_size(kind, arguments, random_encoders):
    model, sizes = shallow(kind, **arguments), [{0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}]
    program = torch.export.export(model, (torch.rand(2, 3, 128, 100),), dynamic_shapes=sizes).module()
    for x in map(torch.rand, SHAPES):
        torch.testing.assert_close(program(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.fixture
def folder(tmp_path):
    pixie_fast.PixIE(width=8, dppb=False, denoise=False).save_pretrained(tmp_path / "weights")
    return tmp_path / "weights"


@pytest.mark.slow
def test_the_command_writes_one_file_and_keeps_it_only_if_it_is_right(folder, tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    export(path := tmp_path / "out/model.onnx", str(folder))
    session, model, x = (
        runtime.InferenceSession(path),
        pixie_fast.PixIE.from_pretrained(folder),
        torch.rand(3, 3, 9, 128),
    )
    assert [x.name for x in session.get_inputs()] == ["image"]
    torch.testing.assert_close(torch.from_numpy(session.run(["enhanced"], {"image": x.numpy()})[0]), model(x))
    before = path.read_bytes()
    monkeypatch.setattr("pixie_fast.model.export.difference", lambda *_: float("nan"))
    with pytest.raises(FloatingPointError, match="was not written"):
        export(path, str(folder), overwrite=True)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_mistakes_are_named_before_any_work(tmp_path, monkeypatch):
    (taken := tmp_path / "taken.onnx").touch()
    with pytest.raises(FileExistsError, match="--overwrite"):
        export(taken)
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        export(tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "pixie_fast.model.export", raising=False)
    with pytest.raises(ValueError, match="needs the `export` extra"):
        export(tmp_path / "new.onnx")
