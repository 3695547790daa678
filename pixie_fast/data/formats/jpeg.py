"""JPEG. Of a file with further pictures, such as Ultra HDR's gain map, the first is the photo."""

import io
import re
import struct
from dataclasses import replace

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..metadata import Metadata, exif, xmp
from ..photo import Header, Photo
from . import pillow

XMP, MORE_XMP = b"http://ns.adobe.com/xap/1.0/\0", b"http://ns.adobe.com/xmp/extension/\0"
PHOTOSHOP = b"Photoshop 3.0\0"
ROOM = 65533  # in a segment
# The others hold what travels apart, or describe the old pixels: their coding, gain maps, previews and signatures.
MAKERS = {f"APP{number}" for number in (0, 1, 3, 4, 5, 6, 7, 8, 9, 12, 15)}
STANDARD = (b"JFIF", b"JFXX", b"AVI1", b"SPIFF", b"Exif\0", b"http://ns.adobe.com/")
PREVIEW = re.compile(rb"\xff\xd8\xff[\xc4\xdb\xe0\xe1]")


class File(JpegImageFile):
    def getexif(self) -> Image.Exif:
        """Pillow looks there for a resolution, and would refuse a whole photo for a flaw in it."""
        return Image.Exif()


def open_(data: bytes) -> Header:
    image = File(io.BytesIO(data))
    return Header(*image.size, lambda: Photo(pillow.pixels_of(image), metadata_of(image), left_out=left_out(image)))


def left_out(image: JpegImageFile) -> tuple[str, ...]:
    packet = image.info.get("xmp", b"")
    found = {
        "an HDR gain map": b"hdr-gain-map" in packet,
        "further pictures": b"hdr-gain-map" not in packet and ("mp" in image.info or b"depthmap" in packet),
        "content credentials": any(name == "APP11" and b"c2pa" in x for name, x in image.applist),
        "a motion clip": re.search(b'(MotionPhoto|MicroVideo)(="|>)1', packet),
    }
    return tuple(what for what, present in found.items() if present)


def metadata_of(image: JpegImageFile) -> Metadata:
    def contents(marker: str, prefix: bytes = b"") -> list[bytes]:
        return [x[len(prefix) :] for name, x in image.applist if name == marker and x.startswith(prefix)]

    said = pillow.metadata_of(image)
    packet, *others = contents("APP1", XMP) or [b""]
    parts = sorted((x[36:40], x[40:]) for x in contents("APP1", MORE_XMP) if x[:32] in packet)
    for extension in (*others, b"".join(part for _, part in parts)):
        packet = xmp.joined(packet, extension)
    own = [(name, x) for name, x in image.applist if name in MAKERS and not x.startswith(STANDARD)]
    previews = {name for name, x in own if PREVIEW.search(x)}  # which may go on in further segments
    return replace(
        said,
        xmp=packet,
        photoshop=b"".join(contents("APP13", PHOTOSHOP)),
        comment=b"\n".join(contents("COM")),
        dpi=said.dpi if image.info.get("jfif_unit") else None,  # or Pillow has made it up
        other_chunks=tuple((bytes([0xE0 + int(name[3:])]), x) for name, x in own if name not in previews),
    )


def segments(marker: bytes, content: bytes, prefix: bytes = b"") -> bytes:
    room = ROOM - len(prefix)
    parts = (prefix + content[at : at + room] for at in range(0, len(content), room))
    return b"".join(b"\xff" + marker + struct.pack(">H", len(part) + 2) + part for part in parts)


def encode(photo: Photo) -> bytes:
    said, room = photo.metadata, ROOM - len(MORE_XMP) - 40
    packet, extension, digest = xmp.split(said.xmp, ROOM - len(XMP))
    extra = [segments(b"\xe1", said.exif, exif.PREFIX), segments(b"\xe1", packet, XMP)]
    for at in range(0, len(extension), room):
        place = struct.pack(">II", len(extension), at)
        extra.append(segments(b"\xe1", extension[at : at + room], MORE_XMP + digest + place))
    extra += [segments(b"\xed", said.photoshop, PHOTOSHOP), segments(b"\xfe", said.comment)]
    extra += [segments(marker, content) for marker, content in said.other_chunks]
    options = {"quality": 95, "subsampling": 0, "dpi": said.dpi or (0, 0)}
    return pillow.saved(photo, "JPEG", extra=b"".join(extra), icc_profile=said.icc, **options)
