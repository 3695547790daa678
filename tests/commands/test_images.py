"""A picture reads the same however it was saved."""

import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image, ImageOps

from pixie_fast import images

from .conftest import picture, write


def assert_reads_as(path, want, within=0):
    np.testing.assert_allclose(images.read(path) * 255, np.asarray(want), atol=within + 1e-3)


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.tif", "a.webp", "café 1.png"])
def test_formats(name, tmp_path):
    assert_reads_as(write(tmp_path / name, picture(0), lossless=True), picture(0))


def test_wrong_extension(tmp_path):
    assert_reads_as(write(tmp_path / "a.jpg", picture(0), format="png"), picture(0))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("RGBA", "tif"), ("CMYK", "tif"), ("CMYK", "jpg")],
)
def test_colour_modes(mode, suffix, tmp_path):
    image = Image.fromarray(picture(0)).convert(mode)
    if "A" in mode:
        image.putalpha(100)
    image.save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as saved:
        assert_reads_as(path, saved.convert("RGB"), within=1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bits_are_kept(suffix, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 300, (5, 7, 3), dtype=np.uint16)
    path = tmp_path / f"a.{suffix}"
    assert oiio.ImageBuf(pixels).write(str(path))
    np.testing.assert_allclose(images.read(path) * 65535, pixels, atol=1e-3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_orientation(orientation, suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    with Image.open(path := write(tmp_path / f"a.{suffix}", picture(0), exif=exif, subsampling=0)) as saved:
        assert_reads_as(path, ImageOps.exif_transpose(saved), within=1)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_file_is_named(suffix, share, tmp_path):
    content = (path := write(tmp_path / f"cut.{suffix}", picture(0, (200, 200)))).read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=f"cut.{suffix} cannot be read: ."):
        images.read(path)
