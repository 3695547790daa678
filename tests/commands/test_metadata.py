"""What a file says of its picture survives while it is true, and goes when it is not. Pillow reads the results."""

import io
import struct
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo

from pixie_fast.data import images
from pixie_fast.data.metadata import Metadata, exif

from .conftest import copied, picture, write

SUFFIXES = [".jpg", ".png", ".tif", ".webp", ".avif"]
NOTE = b"Maker\0" + bytes(range(1, 200))
LATITUDE = struct.pack(">6I", 51, 1, 27, 1, 7, 2)
PHOTO = {0x9003: "2019:01:02 03:04:05", 0x8827: 3200, 0x920A: 90.0, 0xA434: "Acme 50mm", 0x927C: NOTE, 0xA001: 65535}
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().replace(b"lcms", b"mine")
NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "e": "http://ns.adobe.com/exif/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "area": "http://ns.adobe.com/xmp/sType/Area#",
    "drone": "http://www.dji.com/drone-dji/1.0/",
}
KEYWORDS = "<dc:subject><rdf:Bag><rdf:li>café &amp; bar</rdf:li></rdf:Bag></dc:subject>"
GAIN_MAP = 'xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"'


def packet(attributes="", body=KEYWORDS):
    declared = " ".join(f'xmlns:{prefix}="{name}"' for prefix, name in NAMESPACES.items())
    description = f"<rdf:Description {attributes}>{body}</rdf:Description>"
    return f"<x:xmpmeta xmlns:x='adobe:ns:meta/'><rdf:RDF {declared}>{description}</rdf:RDF></x:xmpmeta>".encode()


def camera(orientation=1, thumbnail=b"", more=()):
    """EXIF as a camera writes it."""
    tags = Image.Exif()
    tags.update({0x0112: orientation, 0x010F: "Maker", 0x8298: "Nobody"})
    tags.get_ifd(0x8769).update(PHOTO | {0xA002: 48, 0xA003: 40} | dict(more))
    tags.get_ifd(0x8825).update({1: "N", 2: (51.0, 27.0, 3.5)})
    data = tags.tobytes()[6:]
    if thumbnail:
        link = 10 + 12 * data[9]
        second = struct.pack(">HHHIIHHIII", 2, 0x201, 4, 1, len(data) + 30, 0x202, 4, 1, len(thumbnail), 0)
        data = data[:link] + struct.pack(">I", len(data)) + data[link + 4 :] + second + thumbnail
    return b"Exif\0\0" + data


def segment(marker, content):
    return bytes([255, marker]) + struct.pack(">H", len(content) + 2) + content


def note_offset(path):
    """From the start of the TIFF structure, as the offsets inside a maker note count."""
    data = path.read_bytes()
    return data.index(NOTE) - data.index(b"MM\0*")


@pytest.mark.parametrize("first", SUFFIXES)
@pytest.mark.parametrize("second", SUFFIXES)
def test_every_tag_survives_any_two_formats(first, second, tmp_path):
    xmp = packet('e:FocalLength="9000/100"')
    source = write(tmp_path / "a.jpg", picture(0), exif=camera(6), xmp=xmp, icc_profile=PROFILE)
    middle = copied(source, first).rename(tmp_path / f"middle{first}")
    with Image.open(path := copied(middle, second)) as copy:
        tags = copy.getexif()
        assert (copy.size, tags.get(0x0112, 1), tags[0x010F], tags[0x8298]) == ((40, 48), 1, "Maker", "Nobody")
        assert tags.get_ifd(0x8769) == PHOTO | {0xA002: 40, 0xA003: 48}
        assert tags.get_ifd(0x8825) == {1: "N", 2: (51.0, 27.0, 3.5)}
        assert (copy.info["icc_profile"], copy.info["xmp"]) == (PROFILE, xmp)
    assert note_offset(path) == note_offset(source)


def test_exif_that_needs_no_change_keeps_its_bytes(tmp_path):
    with Image.open(copied(write(tmp_path / "a.jpg", picture(0), exif=camera()))) as copy:
        assert copy.info["exif"] == camera()


def test_what_described_the_old_pixels_goes(enhance, tmp_path):
    Image.fromarray(picture(1)).save(small := io.BytesIO(), "JPEG")
    face = '<dc:source area:x="0.25" area:y="0.1" area:w="0.3" area:h="0.2"/>'
    xmp = packet(f'{GAIN_MAP} tiff:Orientation="6" e:PixelXDimension="48"', KEYWORDS + face)
    tags = camera(6, small.getvalue(), {0x9214: (12, 4, 10, 6)})
    path = write(tmp_path / "a.jpg", picture(0), exif=tags, xmp=xmp, quality=100, subsampling=0)
    path.write_bytes(path.read_bytes() + small.getvalue())  # where Ultra HDR has its gain map
    assert "a.jpg: the output lacks an HDR gain map" in enhance("a.jpg", "-o", "b.png", "--strength=0")
    assert b"\xff\xd8\xff" not in images.load(tmp_path / "b.png").metadata.exif
    with Image.open(tmp_path / "b.png") as copy:
        np.testing.assert_allclose(copy, np.rot90(picture(0), -1), atol=4)
        assert copy.getexif().get_ifd(0x8769)[0x9214] == (36, 12, 6, 10) and not copy.getexif().get_ifd(-1)
        assert b"hdr" not in copy.info["xmp"]
        description = ElementTree.fromstring(copy.info["xmp"]).find(".//rdf:Description", NAMESPACES)
    assert list(description.attrib.values()) == ["1", "40"]
    assert [float(x) for x in description.find("dc:source", NAMESPACES).attrib.values()] == [0.9, 0.25, 0.2, 0.3]
    assert description.find(".//rdf:li", NAMESPACES).text == "café & bar"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_strip_gps(suffix, enhance, tmp_path):
    xmp = packet(
        'e:GPSLatitude="51,27.06N" drone:GpsLongtitude="-2.6033"', KEYWORDS + "<e:GPSAltitude>7131</e:GPSAltitude>"
    )
    extra = segment(0xE6, b"GoPro\0GPS5")
    write(tmp_path / "a.jpg", picture(0), exif=camera(), xmp=xmp, extra=extra)
    enhance("a.jpg", "-o", f"kept{suffix}")
    enhance(f"kept{suffix}", "-o", "out", "--strip-gps", "--compare")
    assert LATITUDE in (tmp_path / f"kept{suffix}").read_bytes()
    for path in (tmp_path / "out").iterdir():
        assert not [x for x in (LATITUDE, b"51,27", b"2.6033", b"7131", b"GPS5") if x in path.read_bytes()]
        with Image.open(path) as copy:
            assert 0x8825 not in copy.getexif() and copy.getexif().get_ifd(0x8769)[0x927C] == NOTE
            assert "café".encode() in copy.info["xmp"]


def test_strip_gps_from_a_pngs_text_and_from_broken_xmp(enhance, tmp_path):
    info = PngInfo()
    info.add_text("Raw profile type exif", f"\nexif\n{len(camera())}\n{camera().hex()}\n", zip=True)
    info.add_text("exif:GPSLatitude", "51/1")
    info.add_text("Title", "Night")
    info.add_itxt("XML:com.adobe.xmp", "<a e:GPSLatitude='51,27N'><b>")
    enhance(write(tmp_path / "a.png", picture(0), pnginfo=info), "-o", "b.png", "--strip-gps")
    with Image.open(tmp_path / "b.png") as copy:
        assert copy.text == {"Title": "Night"} and set(copy.getexif()) == {0x0112, 0x010F, 0x8298, 0x8769}


def test_iptc_comments_resolution_and_makers_segments(enhance, tmp_path):
    resources = [(0x404, b"\x1c\2\x19\0\5night"), (0x40C, b"old thumbnail!")]
    block = b"".join(struct.pack(">4sHHI", b"8BIM", number, 0, len(x)) + x for number, x in resources)
    extra = segment(0xED, b"Photoshop 3.0\0" + block) + segment(0xE6, b"GoPro\0data")
    source = write(tmp_path / "a.jpg", picture(0), extra=extra, comment=b"Hello", dpi=(300, 300))
    for path in (copied(source), copied(copied(source, ".png"), ".jpeg"), copied(source, ".tif")):
        with Image.open(path) as copy:
            assert IptcImagePlugin.getiptcinfo(copy) == {(2, 25): b"night"} and copy.info["dpi"] == (300, 300)
            assert copy.format == "TIFF" or copy.info["comment"] == b"Hello"
        assert b"old thumbnail" not in path.read_bytes()
    assert b"GoPro\0data" in (tmp_path / "copy.jpg").read_bytes()
    said = enhance("a.jpg", "-o", "a.webp")
    assert all(f"a.jpg: the output lacks {what}" in said for what in ("IPTC", "a comment", "the input's format"))


def test_exif_and_xmp_too_long_for_one_jpeg_segment(tmp_path):
    (info := PngInfo()).add_itxt("XML:com.adobe.xmp", packet(body=f"{KEYWORDS}<dc:rights>{'ab' * 70000}</dc:rights>"))
    path = copied(write(tmp_path / "a.png", picture(0), pnginfo=info, exif=camera(more={0x9286: bytes(70000)})), ".jpg")
    with Image.open(path) as copy:
        assert "café".encode() in copy.info["xmp"] and b"HasExtendedXMP" in copy.info["xmp"]
        assert len(copy.getexif().get_ifd(0x8769)[0x9286]) == 70000
    whole = ElementTree.fromstring(images.load(path).metadata.xmp)
    assert [x.text for x in whole.iterfind(".//dc:rights", NAMESPACES)] == ["ab" * 70000]
    assert len(whole.findall(".//dc:subject", NAMESPACES)) == 1


def test_a_maker_note_far_into_a_tiff_says_how_far_it_moved(tmp_path, monkeypatch):
    source = copied(write(tmp_path / "a.jpg", picture(0), exif=camera()), ".tif")
    monkeypatch.setattr(exif, "FARTHEST_NOTE", 20)
    with Image.open(path := copied(source, ".png")) as copy:
        assert copy.getexif().get_ifd(0x8769)[0xEA1D] == note_offset(path) - note_offset(source) < 0


def in_srgb(path, colour):
    with Image.open(path) as image:
        patch, profile = Image.new("RGB", (1, 1), colour), io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(patch, profile, ImageCms.createProfile("sRGB")).getpixel((0, 0))


def test_adobe_rgb_that_only_exif_names(tmp_path):
    source = write(tmp_path / "a.jpg", picture(0), exif=camera(more={0xA005: {1: "R03"}}))
    with Image.open(copied(source)) as copy:
        assert copy.getexif().get_ifd(0xA005) == {1: "R03"} and copy.getexif().get_ifd(0x8769)[0xA001] == 65535
    np.testing.assert_allclose(in_srgb(copied(source, ".png"), (150, 100, 50)), (166, 100, 42), atol=1)


@pytest.mark.parametrize(
    ("chunk", "content", "want"),
    [
        (b"cICP", bytes([12, 13, 0, 1]), (159, 97, 38)),
        (b"cHRM", struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000), (159, 97, 38)),
        (b"gAMA", struct.pack(">I", 100000), (202, 168, 122)),
    ],
)
def test_a_pngs_colour_chunks_stay_or_become_a_profile(chunk, content, want, tmp_path):
    (info := PngInfo()).add(chunk, content)
    source = write(tmp_path / "a.png", picture(0), pnginfo=info)
    assert chunk + content in (data := copied(source).read_bytes()) and b"sRGB" not in data
    np.testing.assert_allclose(in_srgb(copied(source, ".jpg"), (150, 100, 50)), want, atol=1)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(8, 330), st.integers(0, 255)), max_size=6), st.integers(20, 700))
def test_damaged_exif_is_edited_without_an_error_or_a_shift(changes, length):
    data = bytearray(camera(6, b"thumbnail")[6:])
    for at, value in changes:
        data[at] = value
    said = Metadata(exif.bare(data[:length]))
    edited = said.turned(said.orientation(), 48, 40).sized(40, 48).without_position()
    assert len(said.exif) <= len(edited.exif) <= len(said.exif) + 40
