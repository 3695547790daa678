"""HEIC, AVIF and camera raw."""

import struct
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from pixie_fast.data import formats, images
from pixie_fast.data.photo import Photo
from pixie_fast.enhancing import writer

from .conftest import listing, picture, write
from .test_metadata import NOTE, PROFILE, camera, in_srgb, packet

DEEP = (picture(0) * np.uint16(4) + np.arange(48, dtype=np.uint16)[:, None] % 4).clip(0, 1023)  # needs all 10 bits
P3 = {"color_primaries": 12, "transfer_characteristics": 13}


def heic(path, pixels, **options):
    path.parent.mkdir(exist_ok=True)
    mode = ("RGB", "RGBA")[pixels.shape[2] - 3] + ";16" * (pixels.dtype == np.uint16)
    file = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    file.save(path, quality=-1, chroma=444, matrix_coefficients=0, enc_params={"preset": "ultrafast"}, **options)
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once(orientation, tmp_path):
    (image := Image.fromarray(picture(0))).info["exif"] = camera(orientation)
    photo = images.load(heic(tmp_path / "a.heic", picture(0), exif=camera(orientation)))
    np.testing.assert_array_equal(photo.pixels, ImageOps.exif_transpose(image))
    assert photo.metadata.orientation() == 1


def test_a_phones_heic_becomes_a_jpeg_with_all_its_tags(enhance, tmp_path):
    heic(tmp_path / "in/a.HEIC", picture(0), exif=camera(6), xmp=packet(), icc_profile=PROFILE)
    heic(tmp_path / "in/b.heic", picture(1))
    write(tmp_path / "in/b.jpg", picture(2))
    said = enhance("in", "-o", "out", "--strength=0")
    assert "and 1 more: HEIC cannot be written, so the output is JPEG" in said
    assert listing(tmp_path / "out") == ["a.jpg", "b.heic.jpg", "b.jpg"]
    with Image.open(tmp_path / "out/a.jpg") as copy:
        assert np.abs(copy - np.rot90(picture(0), -1).astype(int)).mean() < 2
        assert (copy.getexif()[0x0112], copy.getexif().get_ifd(0x8769)[0x927C]) == (1, NOTE)
        assert (copy.info["icc_profile"], copy.info["xmp"]) == (PROFILE, packet())
    assert "Enhanced 0, kept 3" in enhance("in", "-o", "out")


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_10_bits_of_display_p3_become_a_16_bit_png(suffix, enhance, tmp_path):
    if suffix == "heic":
        heic(tmp_path / "a.heic", DEEP << 6, **P3)
    else:
        coded = imagecodecs.avif_encode(DEEP, 100, speed=10, bitspersample=10, primaries=12, transfer=13, matrix=0)
        (tmp_path / "a.avif").write_bytes(coded)
    said = enhance(f"a.{suffix}", "-o", "out", "--strength=0")
    assert f"{suffix.upper()} of over 8 bits cannot be written, so the output is PNG" in said
    np.testing.assert_allclose(imagecodecs.imread(tmp_path / "out/a.png") / 65535 * 1023, DEEP, atol=0.01)
    np.testing.assert_allclose(in_srgb(tmp_path / "out/a.png", (150, 100, 50)), (159, 97, 38), atol=1)
    assert "lacks the input's depth" in enhance(f"a.{suffix}", "-o", "b.avif")


def test_a_heic_with_alpha_keeps_it(enhance, tmp_path):
    enhance(heic(tmp_path / "a.heic", rgba := np.dstack([picture(0), picture(1)[..., 0]])), "-o", "out", "--strength=0")
    np.testing.assert_array_equal(images.load(tmp_path / "out/a.png").pixels, rgba)


def test_hdr_and_truncated_heics_are_named(enhance, tmp_path):
    heic(tmp_path / "in/hdr.heic", DEEP << 6, color_primaries=9, transfer_characteristics=16)
    (path := heic(tmp_path / "in/cut.heic", picture(0))).write_bytes(path.read_bytes()[:-500])
    said = enhance("in", "-o", "out", fails=True)
    assert "hdr.heic cannot be read: it is HDR (PQ)" in said and "cut.heic cannot be read: it is truncated" in said


def dng(path, linear, orientation=1):
    """A camera that sees sRGB's primaries, with red at half and blue at a quarter of green's sensitivity."""
    gains = np.array([0.5, 1, 0.25])
    xyz = np.array([[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.204, 1.057]]) * gains[:, None]
    colour = np.tile([[0, 1], [1, 2]], (len(linear) // 2, linear.shape[1] // 2))
    mosaic = np.take_along_axis(linear * gains, colour[..., None], 2)[..., 0]
    ratios = [[x for value in values.flat for x in (round(10000 * value), 10000)] for values in (xyz, gains)]
    tags = [(271, 2, 0, "Acme"), (272, 2, 0, "One"), (274, 3, 1, orientation), (33421, 3, 2, (2, 2))]
    tags += [(33422, 1, 4, (0, 1, 1, 2)), (50706, 1, 4, (1, 4, 0, 0)), (50717, 4, 1, 65535), (50778, 3, 1, 21)]
    tags += [(50721, 10, 9, ratios[0]), (50728, 5, 3, ratios[1])]
    tifffile.imwrite(path, (65535 * mosaic).round().astype(np.uint16), photometric="cfa", extratags=tags, metadata=None)
    return path


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_raw_becomes_an_upright_16_bit_tiff_in_srgb(orientation, turns, enhance, tmp_path):
    linear = np.full((48, 64, 3), (0.2, 0.05, 0.01))
    linear[:24, :32] = 0.1
    said = enhance(dng(tmp_path / "a.DNG", linear, orientation), "-o", "out", "--strength=0")
    assert "camera raw cannot be written, so the output is TIFF" in said
    with tifffile.TiffFile(tmp_path / "out/a.tif") as file:
        pixels, tags = file.asarray(), {tag.name: tag.value for tag in file.pages[0].tags}
    assert pixels.dtype == np.uint16 and (tags["Make"], tags["Orientation"]) == ("Acme", 1)
    assert not {"DNGVersion", "CFAPattern", "ColorMatrix1"} & tags.keys()
    want = np.rot90(1.055 * linear ** (1 / 2.4) - 0.055, turns)
    np.testing.assert_allclose(pixels[8::32, 8::32] / 65535, want[8::32, 8::32], atol=0.004)


def test_a_raw_file_is_not_taken_for_its_preview_or_padded(tmp_path):
    data = dng(tmp_path / "a.tif", np.full((48, 64, 3), 0.1)).read_bytes()
    assert images.load(tmp_path / "a.tif").pixels.shape == (48, 64, 3)
    (tmp_path / "cut.dng").write_bytes(data[:-2000])
    with pytest.raises(ValueError, match="truncated or damaged"):
        images.read(tmp_path / "cut.dng")


def test_a_cr3s_directories_are_joined(tmp_path):
    parts = {b"CMT1": {0x010F: "Canon"}, b"CMT2": {0x8827: 6400}, b"CMT3": {6: "Canon EOS"}, b"CMT4": {1: "N"}}
    data = b"\0\0\0\x0cftypcrx "
    for name, values in parts.items():
        (tags := Image.Exif()).update(values)
        data += struct.pack(">I4s", len(tags.tobytes()) + 2, name) + (content := tags.tobytes()[6:])
        parts[name] = content
    said = formats.module("raw").metadata_of(data, None)
    writer.save(path := tmp_path / "a.tif", Photo(picture(0)[None], said), "tiff")
    with Image.open(path) as copy:
        tags = copy.getexif()
        assert (tags[0x010F], tags.get_ifd(0x8769)[0x8827], tags.get_ifd(0x8825)) == ("Canon", 6400, {1: "N"})
    assert path.read_bytes()[8:].startswith(parts[b"CMT3"][8:])  # at the offset that its own offsets assume


def test_raw_names_its_extra(enhance, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    monkeypatch.delitem(sys.modules, "pixie_fast.data.formats.raw", raising=False)
    assert "'.[raw]'" in enhance(dng(tmp_path / "a.dng", np.zeros((48, 64, 3))), "-o", "out", fails=True)
