import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import pixie_fast
from bench.cases import randomise
from pixie_fast.model import checkpoint
from pixie_fast.reference.encoder import DINOV2

FORMAT_1 = Path(__file__).with_name("format_1.json")


@pytest.fixture
def model():
    return randomise(pixie_fast.PixIE(encoder=None, width=8, token_dim=8, attn_dim=4, mrpe=False))


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "a model")
    return tmp_path / "a model"


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_round_trip(model, folder):
    loaded = pixie_fast.PixIE.from_pretrained(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert loaded.config == model.config and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_16_bit_and_channels_last_weights_load_in_fp32(model, folder):
    model.to(torch.bfloat16, memory_format=torch.channels_last).save_pretrained(folder)
    loaded = pixie_fast.PixIE.from_pretrained(str(folder))
    torch.testing.assert_close(loaded.state_dict(), model.float().state_dict(), atol=0, rtol=0)


def test_format_1_still_opens(tmp_path):
    """The stored file holds format 1's config.json and the names and shapes of its weights."""
    stored = json.loads(FORMAT_1.read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored["config"]))
    weights = {name: torch.randn(shape) for name, shape in stored["weights"].items()}
    checkpoint.save_file(weights, tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(pixie_fast.PixIE.from_pretrained(tmp_path).state_dict()), weights, atol=0, rtol=0)


def test_the_encoder_is_named_but_not_stored(tmp_path, random_encoders):
    pixie_fast.PixIE(width=8).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["encoder"] == "vit_small_patch16_dinov3.lvd1689m"
    assert {name.split(".")[0] for name in load_file(tmp_path / "model.safetensors")} == {
        "prompt",
        "stem",
        "scales",
        "fusion",
    }
    assert pixie_fast.PixIE.from_pretrained(tmp_path).encoder is not None
    assert pixie_fast.PixIE.from_pretrained(tmp_path, encoder=None).encoder is None


def test_the_encoders_revision_is_stored_and_belongs_to_that_encoder_alone(tmp_path, random_encoders):
    def revision(**overrides):
        return pixie_fast.PixIE.from_pretrained(tmp_path, **overrides).encoder.revision

    pixie_fast.PixIE(width=8, denoise=False).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["format_version"], stored["encoder_revision"]) == (2, 40 * "0")
    edit(tmp_path, encoder_revision="abc")
    assert revision() == "abc" and revision(encoder=DINOV2) == "4610ca143709d58a633b6397a74412c2c3842454"


def test_hub_id(model, folder, monkeypatch):
    def snapshot_download(name, revision, allow_patterns):
        assert (name, revision, allow_patterns) == ("owner/name", "v1", ["config.json", "model.safetensors"])
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert torch.equal(pixie_fast.PixIE.from_pretrained("owner/name", revision="v1").stem.weight, model.stem.weight)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(model, folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert pixie_fast.PixIE.from_pretrained(folder).config == model.config


@pytest.mark.parametrize("error", [OSError, checkpoint.SafetensorError])
def test_a_failed_save_keeps_the_older_checkpoint(model, folder, monkeypatch, error):
    def fail(state, path, metadata):
        path.write_bytes(b"half")
        raise error("No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(checkpoint, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        pixie_fast.PixIE(encoder=None, width=16).save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda folder: edit(folder, format_version=3), ValueError, "has format 3, .* upgrade"),
        (lambda folder: edit(folder, format_version=None), ValueError, "not a PixIE configuration"),
        (lambda folder: edit(folder, depth=3), ValueError, "unknown or missing options: depth"),
        (lambda folder: edit(folder, width="8"), ValueError, "config.json, width must be int"),
        (lambda folder: edit(folder, width=16), ValueError, "do not fit .* size mismatch"),
        (lambda folder: edit(folder, mrpe=True), ValueError, "do not fit .* Missing key"),
        (lambda folder: (folder / "config.json").write_text("{"), ValueError, "not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), ValueError, "not a PixIE configuration"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\x80\x04junk"), ValueError, "is damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), FileNotFoundError, "has no model.safetensors"),
        (lambda folder: folder.rename(folder.with_name("moved")), FileNotFoundError, "is not a folder"),
    ],
)
def test_a_bad_checkpoint_gets_a_clear_error(folder, spoil, error, message):
    spoil(folder)
    with pytest.raises(error, match=message):
        pixie_fast.PixIE.from_pretrained(folder)
