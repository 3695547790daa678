"""A picture reads the same however it was saved."""

import resource
import struct

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from pixie_fast.data import formats, images
from pixie_fast.data.photo import Photo
from pixie_fast.data.pixels import upright
from pixie_fast.enhancing import writer

from .conftest import copied, ink_profile, picture, write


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
    imagecodecs.imwrite(path, pixels, **{"photometric": "rgb"} if suffix == "tif" else {})
    np.testing.assert_allclose(images.read(path) * 65535, pixels, atol=1e-3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif"])
def test_orientation(orientation, suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    with Image.open(path := write(tmp_path / f"a.{suffix}", picture(0), exif=exif, subsampling="4:4:4")) as saved:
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


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp", "gif", "avif"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7, 0.99])
def test_a_truncated_file_is_named(suffix, share, tmp_path):
    content = (path := write(tmp_path / f"cut.{suffix}", picture(0, (200, 200)))).read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=f"cut.{suffix} cannot be read: ."):
        images.read(path)


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels"),
    [(suffix, dtype, n) for suffix in (".png", ".tif") for dtype in ("uint8", "uint16") for n in (1, 2, 3, 4)]
    + [(".tif", "float32", 3), (".bmp", "uint8", 1), (".bmp", "uint8", 3), (".bmp", "uint8", 4)]
    + [(".webp", "uint8", 3), (".webp", "uint8", 4)],
)
def test_what_is_saved_loads_unchanged(suffix, dtype, channels, tmp_path):
    scale = 1 if dtype == "float32" else np.iinfo(dtype).max
    pixels = (scale * np.random.default_rng(0).uniform(0.01, 1, (5, 7, channels))).astype(dtype)
    writer.save(path := tmp_path / f"a{suffix}", Photo(pixels[None]), formats.BY_SUFFIX[suffix])
    np.testing.assert_array_equal(images.load(copied(path)).pixels, pixels, strict=True)
    if dtype == "uint8":
        with Image.open(path) as saved:
            np.testing.assert_array_equal(np.asarray(saved), pixels.squeeze())


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp", ".webp", ".avif"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
def test_16_bits_in_any_other_format(mode, suffix, tmp_path):
    image = Image.fromarray(picture(0)).convert(mode)
    pixels = np.atleast_3d(image).astype(np.uint16) * 257
    writer.save(path := tmp_path / f"a{suffix}", Photo(pixels[None]), formats.BY_SUFFIX[suffix])
    assert_reads_as(path, image.convert("RGB"), within=15 * (suffix in (".jpg", ".avif")))


def test_premultiplied_alpha_is_divided_out(tmp_path):
    straight = np.dstack([picture(0), np.full((40, 48), 51)]).astype(np.uint16) * 257
    stored = straight.copy()
    stored[..., :3] //= 5
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(images.load(path).pixels, straight, atol=5)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_goes_through_its_profile(suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    inks = Image.new("CMYK", (32, 16), (255, 0, 0, 0))
    inks.paste((0, 0, 0, 255), (0, 0, 16, 16))
    inks.save(path := tmp_path / f"a.{suffix}", icc_profile=ink_profile(), exif=exif)
    photo = images.load(path)
    assert photo.pixels.shape == (32, 16, 3) and not photo.metadata.icc
    np.testing.assert_allclose(photo.pixels[[4, 28], 8], [[0] * 3, [255] * 3], atol=8)


def test_16_bits_of_cmyk_stay_16(tmp_path):
    inks = np.zeros((1, 40, 4), np.uint16)
    inks[..., 3] = 30000 + 20 * np.arange(40)
    for profile in (None, ink_profile()):
        tifffile.imwrite(tmp_path / "a.tif", inks, photometric="separated", iccprofile=profile)
        greys = images.load(tmp_path / "a.tif").pixels[0, :, 1].astype(int)
        assert len(set(greys)) > 20 and (np.diff(greys) <= 0).all() and 30000 < greys[0] < 36000


def flawed(content, flaw):
    tables, scan = content.index(b"\xff\xdb"), content.index(b"\xff\xda")
    segments = {"bytes": b"\0\0", "exif": b"\xff\xe1\0\x14Exif\0\0MM\0*\xff\xff\xff\0junk"}
    segments["resolution"] = b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\2\x01\x1a\0\5\0\0\0\1\0\0\0\x08" + bytes(4)
    segments["profile"] = b"\xff\xe2\0\x14ICC_PROFILE\0\1\1junk"
    if flaw in segments:
        return content[:tables] + segments[flaw] + content[tables:]
    return content[: scan + 12] + b"\0" + content[scan + 13 :] if flaw == "scan" else content + b"a video"


@pytest.mark.parametrize("flaw", ["bytes", "exif", "resolution", "profile", "scan", "trailer"])
def test_a_jpeg_with_a_harmless_flaw_reads_unless_it_is_truncated(flaw, tmp_path):
    want = images.read(path := write(tmp_path / "a.jpg", picture(0, (200, 200))))
    path.write_bytes(content := flawed(path.read_bytes(), flaw))
    assert_reads_as(copied(path, ".png"), 255 * want)
    path.write_bytes(content[:-900])
    with pytest.raises(ValueError, match="truncated"):
        images.read(path)


@pytest.mark.parametrize("format", ["png", "bmp", "tiff", "webp", "jpeg", "gif", "avif"])
def test_a_write_that_is_cut_short_leaves_nothing(format, tmp_path):
    photo = Photo(np.random.default_rng(0).integers(256, size=(1, 64, 64, 3), dtype=np.uint8))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="a cannot be written: File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
            writer.save(tmp_path / "a", photo, format)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


RAMP = np.arange(0, 256, 17, dtype=np.uint8).reshape(4, 4)
RGB = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
TABLE = np.stack([np.arange(256), np.zeros(256), 255 - np.arange(256)]).astype(np.uint16) * 257
TIFFS = {  # what is stored, how, and what it means
    "white is zero": (255 - RAMP, {"photometric": "miniswhite"}, RAMP),
    "white is zero, 16 bits": (65535 - RAMP * np.uint16(257), {"photometric": "miniswhite"}, RAMP),
    "white is zero, floats": (1 - RAMP / np.float32(255), {"photometric": "miniswhite"}, RAMP),
    "1 bit": (RAMP > 99, {"photometric": "miniswhite"}, 255 * (RAMP <= 99)),
    "4 bits": (RAMP // 17, {"bitspersample": 4}, RAMP),
    "12 bits": (RAMP // 17 * np.uint16(273), {"bitspersample": 12}, RAMP),
    "32 bits": (RAMP * np.uint32(0x01010101), {}, RAMP),
    "16 bits in 32": (RAMP * np.int32(257), {}, RAMP),
    "signed": ((RAMP / 255 * 32767).astype(np.int16), {}, RAMP),
    "half": ((RAMP / 255).astype(np.float16), {}, RAMP),
    "double, with overshoot": (np.where(RAMP == 255, 1.02, np.where(RAMP, RAMP / 255, -0.01)), {}, RAMP),
    "palette": (RAMP, {"colormap": TABLE}, np.dstack([RAMP, 0 * RAMP, 255 - RAMP])),
    "planes": (np.moveaxis(RGB, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "tiles": (RGB * np.uint16(257), {"photometric": "rgb", "tile": (16, 16), "byteorder": ">"}, RGB),
    "BigTIFF": (RGB, {"photometric": "rgb", "bigtiff": True}, RGB),
    "a channel that is not alpha": (np.dstack([RGB, 0 * RAMP]), {"photometric": "rgb", "extrasamples": [0]}, RGB),
    "inks, 16 bits": (np.dstack([255 - RGB, 0 * RAMP]) * np.uint16(257), {"photometric": "separated"}, RGB),
    **{name: (RGB, {"photometric": "rgb", "compression": name}, RGB) for name in ("zstd", "lzma", "lzw", "packbits")},
}  # fmt: skip


@pytest.mark.parametrize("name", TIFFS)
def test_what_a_tiffs_samples_mean(name, tmp_path):
    stored, options, want = TIFFS[name]
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    for file in (path, copied(path)):
        assert images.load(file).pixels.shape == np.atleast_3d(want).shape
        assert_reads_as(file, np.broadcast_to(np.atleast_3d(want), (4, 4, 3)), within=0.1)


@pytest.mark.parametrize(("photometric", "zero"), [("cielab", 0), ("icclab", 128)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_lab_tiff(photometric, zero, dtype, tmp_path):
    lab, most = np.array([[[50.2, 0, 0], [60, -20, 31]]]), np.iinfo(dtype).max
    stored = np.dstack([lab[..., :1] * most / 100, (lab[..., 1:] + zero) % 256 * (most + 1) / 256])
    tifffile.imwrite(tmp_path / "a.tif", stored.round().astype(dtype), photometric=photometric)
    assert_reads_as(tmp_path / "a.tif", [[[119, 119, 119], [123, 154, 88]]], within=1)


@pytest.mark.parametrize("extent", ["full", "limited"])
def test_a_grey_avif(extent, tmp_path):
    grey = write(tmp_path / "a.avif", picture(0)[..., 0] // 4, range=extent, quality=100)
    np.testing.assert_allclose(images.load(grey).pixels[..., 0], picture(0)[..., 0] // 4, atol=1)


@pytest.mark.parametrize("disposal", [0, 1, 2])
@pytest.mark.parametrize("blend", [0, 1])
def test_a_pngs_frames_are_laid_over_each_other(disposal, blend, tmp_path):
    frames = np.repeat(np.dstack([RGB, RAMP.T | 1])[None], 4, axis=0)
    frames[1, :2, 1:], frames[2, 1:3, :2], frames[3, 3] = (200, 0, 9, 100), (0, 90, 0, 200), (1, 2, 3, 255)
    options = {"disposal": disposal, "blend": blend, "duration": 10}
    path = write(
        tmp_path / "a.png", frames[0], save_all=True, append_images=[*map(Image.fromarray, frames[1:])], **options
    )
    with av.open(path) as saved:
        shown = [x.to_ndarray(format="rgba") for x in saved.decode(video=0)]
    np.testing.assert_allclose(images.load(path).frames, shown, atol=2)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (RAMP.astype(np.float32), r"must lie in \[0, 1\], but its own span \[0, 255\]"),
        (np.full((4, 4), np.nan, np.float32), "must lie in"),
        (RAMP.astype(np.int16) - 9, "black and white are unknown"),
        (RAMP.astype(np.int32), "black and white are unknown"),
        (RAMP.astype(np.complex64), "complex"),
    ],
)
def test_a_tiff_of_unknown_scale_is_refused_for_training_too(stored, message, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored)
    with pytest.raises(ValueError, match=message):
        images.read(tmp_path / "a.tif")


def test_a_tiffs_preview_is_passed_over_and_a_loop_of_pages_ends(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(RAMP[:2, :2], subfiletype=1)
        file.write(RAMP)
    with tifffile.TiffFile(path) as file:
        link, first = file.pages.next_page_offset, file.pages[0].offset
    path.write_bytes((data := path.read_bytes())[:link] + struct.pack("<I", first) + data[link + 4 :])
    np.testing.assert_array_equal(images.load(path, whole=True).pixels[..., 0], RAMP)


def bitmap(path, rows, bits, kind=0, between=b"", size=40, height=4):
    fields = struct.pack("<IiiHHI12xI4x", size, 4, height, 1, bits, kind, len(between) // 4 * (not kind))
    path.write_bytes(struct.pack("<2s8xI", b"BM", 54 + len(between)) + fields + between + rows.tobytes())
    return images.load(path).pixels


def test_kinds_of_bmp(tmp_path):
    path, bgr, (r, g, b) = tmp_path / "a.bmp", RGB[::-1, :, ::-1], np.moveaxis(RGB.astype(np.uint32), 2, 0)
    np.testing.assert_array_equal(bitmap(path, np.dstack([bgr, 0 * RAMP]), 32), RGB)  # the fourth byte is padding
    np.testing.assert_array_equal(bitmap(path, bgr, 24, between=bytes(8)), RGB)  # a colour table that is not needed
    words, masks = r << 24 | b << 12 | g, struct.pack("<3I", 255 << 24, 255, 255 << 12)
    np.testing.assert_array_equal(bitmap(path, words, 32, 3, masks, height=-4), RGB)
    words, masks = (r // 17 << 12 | g // 17 << 8 | b // 17 << 4 | r // 17).astype("<u2"), (0xF000, 0xF00, 0xF0, 0xF)
    np.testing.assert_array_equal(bitmap(path, words[::-1], 16, 3, struct.pack("<4I", *masks), 56), np.dstack([RGB, r]))


def test_a_16_bit_animation_and_repeated_frames_are_kept(tmp_path):
    frames = np.stack([RGB, RGB, RGB[::-1]]) * np.uint16(251)
    writer.save(tmp_path / "a.png", Photo(frames, durations=(1000 / 30, 0, 90_000), plays=3), "png")
    photo = images.load(tmp_path / "a.png")
    np.testing.assert_array_equal(photo.frames, frames, strict=True)
    assert (photo.durations, photo.plays) == ((1000 / 30, 0, 90_000), 3)


def test_an_animation_past_the_limit_is_refused_by_its_header(tmp_path, monkeypatch):
    path = write(tmp_path / "a.gif", RGB, save_all=True, append_images=[Image.fromarray(RGB[::-1])])
    monkeypatch.setattr(images, "MOST_ANIMATED_PIXELS", 31)
    with pytest.raises(ValueError, match="2 frames of 4 x 4 are past the limit"):
        images.open_(path)


def test_a_file_that_would_not_fit_in_memory_is_not_decoded(tmp_path):
    with pytest.raises(MemoryError, match="reading it needs"):
        images.load(write(tmp_path / "a.png", RGB), room=100)


def test_a_data_set_lists_an_export_and_not_its_original(tmp_path):
    for name in ("a.jpg", "a.NEF", "b.heic", "c.png", "c.avif", "d.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in images.list_images(tmp_path)] == ["a.jpg", "b.heic", "c.png"]
