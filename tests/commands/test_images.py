"""A picture reads the same however it was saved."""

import resource
import shutil

import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image, ImageCms, ImageOps

from pixie_fast.data import images
from pixie_fast.data.pixels import upright
from pixie_fast.enhancing import writer

from .conftest import ink_profile, picture, write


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
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_orientation(orientation, suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    with Image.open(path := write(tmp_path / f"a.{suffix}", picture(0), exif=exif, subsampling=0)) as saved:
        assert_reads_as(path, ImageOps.exif_transpose(saved), within=1)


@pytest.mark.parametrize("mode", ["RGB", "L", "YCbCr", "CMYK", "RGBA"])
@pytest.mark.parametrize("compression", ["raw", "jpeg"])
def test_orientation_of_a_tiff(mode, compression, tmp_path):
    image = Image.fromarray(picture(0)).convert(mode)
    image.save(plain := tmp_path / "plain.tif", compression=compression)
    for orientation in range(2, 9):
        (exif := Image.Exif())[0x0112] = orientation
        image.save(path := tmp_path / "a.tif", compression=compression, exif=exif)
        assert_reads_as(path, 255 * upright(images.read(plain), orientation))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7, 0.99])
def test_a_truncated_file_is_named(suffix, share, tmp_path):
    content = (path := write(tmp_path / f"cut.{suffix}", picture(0, (200, 200)))).read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=f"cut.{suffix} cannot be read: ."):
        images.read(path)


def described():
    """EXIF as a camera writes it, for a photo that is stored on its side, and a colour profile."""
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker", 0x8298: "Nobody"})
    exif.get_ifd(0x8769).update({0x9003: "2019:01:02 03:04:05", 0x8827: 3200, 0xA001: 65535})
    exif.get_ifd(0x8825).update({1: "N", 2: (51.0, 27.0, 3.5)})
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().replace(b"lcms", b"mine")
    return {"exif": exif.tobytes(), "icc_profile": profile}


def copied(path, suffix=None):
    writer.save(copy := path.with_name(f"copy{suffix or path.suffix}"), images.load(path), images.FORMATS[copy.suffix])
    return copy


@pytest.mark.parametrize("source", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("target", [".jpg", ".png", ".tif", ".webp"])
def test_exif_and_the_profile_are_carried_over(source, target, tmp_path):
    path = write(tmp_path / f"a{source}", picture(0), **(options := described()))
    with Image.open(copied(path, target)) as copy:
        exif = copy.getexif()
        assert (copy.size, exif[0x0112], exif[0x010F], exif[0x8298]) == ((40, 48), 1, "Maker", "Nobody")
        assert exif.get_ifd(0x8769)[0x9003] == "2019:01:02 03:04:05"
        assert target == ".tif" or exif.get_ifd(0x8769)[0x8827] == 3200  # OpenImageIO writes no ISO speed to a TIFF
        assert exif.get_ifd(0x8769).get(0xA001) != 1 and "srgb" not in copy.info  # which would overrule the profile
        assert exif.get_ifd(0x8825)[2] == (51.0, 27.0, 3.5)
        assert copy.info["icc_profile"] == options["icc_profile"]


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels"),
    [(suffix, dtype, n) for suffix in (".png", ".tif") for dtype in ("uint8", "uint16") for n in (1, 2, 3, 4)]
    + [(".tif", "float32", 3), (".bmp", "uint8", 1), (".bmp", "uint8", 3), (".bmp", "uint8", 4)]
    + [(".webp", "uint8", 3), (".webp", "uint8", 4)],
)
def test_what_is_saved_loads_unchanged(suffix, dtype, channels, tmp_path):
    scale = 1 if dtype == "float32" else np.iinfo(dtype).max
    pixels = (scale * np.random.default_rng(0).uniform(0.01, 1, (5, 7, channels))).astype(dtype)
    writer.save(path := tmp_path / f"a{suffix}", images.Photo(pixels, oiio.ImageSpec()), images.FORMATS[suffix])
    np.testing.assert_array_equal(images.load(copied(path)).pixels, pixels, strict=True)
    if dtype == "uint8" and suffix != ".bmp":
        with Image.open(path) as saved:
            np.testing.assert_array_equal(np.asarray(saved), pixels.squeeze())


@pytest.mark.parametrize("suffix", list(images.FORMATS))
@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
def test_16_bits_in_any_other_format(mode, suffix, tmp_path):
    image = Image.fromarray(picture(0)).convert(mode)
    pixels = np.atleast_3d(image).astype(np.uint16) * 257
    writer.save(path := tmp_path / f"a{suffix}", images.Photo(pixels, oiio.ImageSpec()), images.FORMATS[suffix])
    assert_reads_as(path, image.convert("RGB"), within=15 * (images.FORMATS[suffix] == "jpeg"))


def test_premultiplied_alpha_is_divided_out(tmp_path):
    straight = np.dstack([picture(0), np.full((40, 48), 51)]).astype(np.uint16) * 257
    stored = straight.copy()
    stored[..., :3] //= 5
    path = tmp_path / "a.tif"
    assert oiio.ImageBuf(stored).write(str(path))
    np.testing.assert_allclose(images.load(path).pixels, straight, atol=5)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_goes_through_its_profile(suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    inks = Image.new("CMYK", (32, 16), (255, 0, 0, 0))
    inks.paste((0, 0, 0, 255), (0, 0, 16, 16))
    inks.save(path := tmp_path / f"a.{suffix}", icc_profile=ink_profile(), exif=exif)
    photo = images.load(path)
    assert photo.pixels.shape == (32, 16, 3) and "ICCProfile" not in photo.metadata
    np.testing.assert_allclose(photo.pixels[[4, 28], 8], [[0] * 3, [255] * 3], atol=8)


def flawed(content, flaw):
    tables, scan = content.index(b"\xff\xdb"), content.index(b"\xff\xda")
    segments = {"bytes": b"\0\0", "exif": b"\xff\xe1\0\x14Exif\0\0MM\0*\xff\xff\xff\0junk"}
    segments["profile"] = b"\xff\xe2\0\x14ICC_PROFILE\0\1\1junk"
    if flaw in segments:
        return content[:tables] + segments[flaw] + content[tables:]
    return content[: scan + 12] + b"\0" + content[scan + 13 :] if flaw == "scan" else content + b"a video"


@pytest.mark.parametrize("flaw", ["bytes", "exif", "profile", "scan", "trailer"])
def test_a_jpeg_with_a_harmless_flaw_reads_unless_it_is_truncated(flaw, tmp_path):
    want = images.read(path := write(tmp_path / "a.jpg", picture(0, (200, 200))))
    path.write_bytes(content := flawed(path.read_bytes(), flaw))
    assert_reads_as(copied(path, ".png"), 255 * want)
    path.write_bytes(content[:-900])
    with pytest.raises(ValueError, match="truncated"):
        images.read(path)


@pytest.mark.parametrize("format", ["png", "bmp", "tiff"])
def test_a_write_that_is_cut_short_leaves_nothing(format, tmp_path):
    photo = images.Photo(np.random.default_rng(0).integers(256, size=(99, 99, 3), dtype=np.uint8), oiio.ImageSpec())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="cannot be written"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (29000, limits[1]))
            writer.save(tmp_path / "a", photo, format)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"a\.jpg cannot be written: the disk needs up to 1 MB free"):
        writer.save(tmp_path / "a.jpg", images.Photo(picture(0), oiio.ImageSpec()), "jpeg")
