"""`pixie_fast.enhance`."""

import imagecodecs
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import pixie_fast
from pixie_fast.enhancing import api, engine
from pixie_fast.model import checkpoint

from .conftest import ink_profile, picture, write

LOW = picture(0)


@pytest.fixture
def model(weights):
    return pixie_fast.PixIE.from_pretrained(weights)


@pytest.fixture
def enhance(model):
    return lambda image, precision="fp32", **more: pixie_fast.enhance(image, weights=model, precision=precision, **more)


@pytest.fixture
def want(model):
    with torch.no_grad():
        return model(torch.tensor(LOW).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).clamp(0, 1).numpy()


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 255), ("u2", 65535), (">u2", 65535), ("f4", 1), ("f8", 1)])
def test_arrays_and_tensors(dtype, scale, enhance, want):
    low = (LOW * (scale / 255)).astype(dtype)
    low.flags.writeable = False
    lit = enhance(low)
    assert lit.dtype == low.dtype.newbyteorder("=") and lit.flags.c_contiguous
    np.testing.assert_allclose(lit / scale, want, atol=0.51 / scale if scale > 1 else 1e-5)
    np.testing.assert_array_equal(enhance(low[::-1].copy()[::-1]), lit)
    tensor = torch.tensor(low.astype(lit.dtype)).permute(2, 0, 1)
    before, result = tensor.clone(), enhance(tensor)
    assert result.dtype == tensor.dtype and torch.equal(tensor, before)
    np.testing.assert_allclose(result.permute(1, 2, 0), lit, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 2), (1, 1, 3), (2, 5, 7, 4), (0, 5, 7, 3)])
def test_the_shape_and_alpha_are_kept(shape, enhance):
    low = np.random.default_rng(0).random(shape, np.float32)
    lit = enhance(low)
    assert lit.shape == shape and ((lit >= 0) & (lit <= 1)).all()
    if shape[-1] in (2, 4):
        np.testing.assert_array_equal(lit[..., -1], low[..., -1])
    planar = torch.tensor(low).movedim(-1, -3) if len(shape) > 2 else torch.tensor(low)
    assert enhance(planar).shape == planar.shape


@pytest.mark.parametrize(
    ("mode", "result"),
    [(x, x) for x in ("RGB", "RGBA", "L", "LA")]
    + [("1", "L"), ("P", "RGB"), ("PA", "RGBA"), ("CMYK", "RGB"), ("YCbCr", "RGB")],
)
def test_pil_modes(mode, result, enhance):
    lit = enhance(image := Image.fromarray(LOW).convert(mode))
    assert lit.mode == result
    np.testing.assert_array_equal(lit, enhance(np.asarray(image.convert(result))))


def test_pil_depth_transparency_and_inks(enhance):
    deep = LOW[..., 0].astype(np.uint16) * 257
    for image in (Image.fromarray(deep), Image.fromarray(deep).convert("I")):
        np.testing.assert_array_equal(enhance(image), enhance(deep), strict=True)
    keyed = Image.fromarray(LOW).convert("P")
    keyed.info["transparency"] = keyed.getpixel((0, 0))
    np.testing.assert_array_equal(enhance(keyed).getchannel("A"), keyed.convert("RGBA").getchannel("A"))
    (inks := Image.new("CMYK", (4, 4), (255, 0, 0, 0))).info["icc_profile"] = ink_profile()
    lit = enhance(inks)
    assert "icc_profile" not in lit.info
    np.testing.assert_allclose(lit, enhance(np.full((4, 4, 3), 255, np.uint8)), atol=3)


def test_a_pil_image_is_turned_upright_and_keeps_its_exif(enhance, tmp_path):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "Maker"})
    Image.fromarray(np.rot90(LOW)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        lit = enhance(image)
        assert image.size == (40, 48) and image.getexif()[0x0112] == 6
    assert dict(lit.getexif()) == {0x010F: "Maker"}
    np.testing.assert_array_equal(lit, enhance(LOW))


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (LOW.astype(np.float32), ValueError, r"must lie in \[0, 1\], but this one spans \[\d+, 255\]"),
        (torch.full((3, 2, 2), -1e-3), ValueError, r"must lie in \[0, 1\]"),
        (torch.tensor([[0, torch.inf]]), ValueError, r"must lie in \[0, 1\]"),
        (np.array([[0.5, np.nan]]), ValueError, "has NaN"),
        (LOW.astype(np.int64), TypeError, "uint8, uint16 or floating-point, got torch.int64"),
        (LOW.transpose(2, 0, 1), ValueError, r"\[H, W, C\].*got \[3, 40, 48\]"),
        (torch.tensor(LOW), ValueError, r"\[C, H, W\].*got \[40, 48, 3\]"),
        (LOW[:0], ValueError, "at least one pixel"),
        (torch.rand(5), ValueError, r"got \[5\]"),
        ([[0]], TypeError, "a path, a PIL image, an array or a tensor, got list"),
        ("missing.png", FileNotFoundError, "missing.png does not exist"),
        (__file__, ValueError, "is not a JPEG"),
    ],
)
def test_bad_images_are_refused_before_the_weights_load(image, error, message):
    with pytest.raises(error, match=message):
        pixie_fast.enhance(image, weights="missing")


def test_a_path(enhance, tmp_path):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "Maker"})
    for path in (write(tmp_path / "a.png", np.rot90(LOW), exif=exif), str(tmp_path / "a.png")):
        np.testing.assert_array_equal(lit := enhance(path), enhance(LOW))
        assert dict(lit.getexif()) == {0x0112: 1, 0x010F: "Maker"}
    deep = LOW.astype(np.uint16) * 13
    imagecodecs.imwrite(tmp_path / "deep.png", deep)
    np.testing.assert_allclose(enhance(tmp_path / "deep.png"), enhance(deep) / 257, atol=0.51)
    moving = enhance(write(tmp_path / "b.png", LOW // 2, save_all=True, append_images=[Image.fromarray(LOW)]))
    with pytest.warns(UserWarning, match="pass its path to keep all frames"):
        enhance(moving)
    moving.seek(1)
    np.testing.assert_allclose(moving, enhance(LOW), atol=1)


def test_strength(enhance, want):
    for low in (LOW, LOW[..., 0], LOW.astype(np.uint16) * 251, LOW / np.float32(255)):
        np.testing.assert_array_equal(enhance(low, strength=0), low, strict=True)
    np.testing.assert_allclose(enhance(LOW, strength=0.3), 0.7 * LOW + 0.3 * 255 * want, atol=0.51)
    with pytest.raises(ValueError, match=r"between 0 and 1, got -0\.1"):
        pixie_fast.enhance(LOW, strength=-0.1, weights="missing")


def test_each_encoder_loads_once(model, weights, monkeypatch):
    api.cached.cache_clear()
    loads = []
    monkeypatch.setattr(pixie_fast.PixIE, "from_pretrained", lambda source, **more: loads.append(more) or model)
    for encoder in ("local-dir:a", "local-dir:a", "local-dir:b"):
        pixie_fast.enhance(LOW, weights=weights, encoder=encoder)
    assert loads == [{"encoder": "local-dir:a"}, {"encoder": "local-dir:b"}]
    with pytest.raises(ValueError, match="has its own"):
        pixie_fast.enhance(LOW, weights=model, encoder="local-dir:a")


@pytest.mark.parametrize("channels", [1, 3])
def test_hidden_colours_change_nothing_and_are_kept(channels, enhance):
    alpha = np.zeros((40, 48, 1), np.uint8)
    alpha[9:30, 5:21] = 200
    cuts = [np.dstack([np.where(alpha, LOW[..., :channels], np.uint8(under)), alpha]) for under in (0, 255)]
    (black, white), visible = map(enhance, cuts), alpha[..., 0] > 0
    np.testing.assert_array_equal(black[visible], white[visible])
    np.testing.assert_array_equal(white[~visible], cuts[1][~visible])
    assert (white[visible] != cuts[1][visible]).any()
    even = np.dstack([np.where(alpha, np.full((40, 48, channels), 90, np.uint8), 0), alpha])
    whole = enhance(np.full((40, 48, channels), 90, np.uint8))
    np.testing.assert_allclose(enhance(even)[visible][:, :-1], whole[visible], atol=1)  # a cut-out has no edge


def test_weights_load_once_until_they_change(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    loads, load, seed = [], checkpoint.load, torch.get_rng_state()
    monkeypatch.setattr(checkpoint, "load", lambda *arguments: loads.append(1) or load(*arguments))
    with torch.inference_mode():
        first = pixie_fast.enhance(LOW, weights=tmp_path)
    np.testing.assert_array_equal(pixie_fast.enhance(LOW, weights=tmp_path), first)
    assert len(loads) == 1 and torch.equal(torch.get_rng_state(), seed)
    model.fusion.conv2.bias.data += 2
    model.save_pretrained(tmp_path)
    assert (pixie_fast.enhance(LOW, weights=tmp_path) == 255).all()


def test_fp16_gives_way_to_fp32_when_it_overflows(model, enhance):
    model.stem.weight.data *= 1e6
    model.fusion.conv2.weight.data /= 1e6
    np.testing.assert_array_equal(enhance(LOW, "fp16"), enhance(LOW))
    model.stem.weight.data *= torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        enhance(LOW, "fp16")


def test_on_a_cpu_bf16_is_only_for_what_does_not_fit_in_fp32(monkeypatch):
    def enhance(image, precision="fp32"):
        return pixie_fast.enhance(image, weights=model, precision=precision)

    model = pixie_fast.PixIE(width=16, dppb=False, denoise=False)
    np.testing.assert_array_equal(enhance(LOW, "auto"), enhance(LOW))
    memory = psutil.virtual_memory()._replace(available=engine.FIXED_BYTES + 150 * 64 * 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    np.testing.assert_array_equal(enhance(LOW, "auto"), enhance(LOW, "bf16"))
    with pytest.raises(MemoryError, match=r"48 x 40 pixels need about 0\.5 GB, or 0\.5 GB with precision bf16"):
        enhance(LOW / 255, "auto")


def test_deep_images_stay_in_fp32_even_under_autocast(enhance):
    deep = LOW.astype(np.uint16) * 257
    with torch.autocast("cpu"):
        lit = enhance(deep, "auto")
    np.testing.assert_array_equal(lit, enhance(deep))
