"""PNG, still or animated. libpng codes the pixels, since Pillow has no 16-bit colour."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from .. import colour
from ..metadata import Metadata, exif, photoshop, resolution, xmp
from ..photo import Header, Photo
from ..pixels import converted, over

Chunk = tuple[bytes, bytes]

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR, TEXT = (b"cICP", b"sRGB", b"gAMA", b"cHRM"), (b"tEXt", b"zTXt", b"iTXt")
XMP, COMMENT, RAW = b"XML:com.adobe.xmp", b"Comment", b"Raw profile type "  # the last as ImageMagick and GIMP write
LONGEST_TEXT = 64 << 20


def chunks(data: bytes) -> Iterator[Chunk]:
    at, kind = len(SIGNATURE), b""
    while at + 12 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        yield kind, data[at + 8 : at + 8 + size]
        at += size + 12


def file_of(parts: Iterable[Chunk]) -> bytes:
    return SIGNATURE + b"".join(
        struct.pack(">I4s", len(x), kind) + x + struct.pack(">I", zlib.crc32(x, zlib.crc32(kind)))
        for kind, x in [*parts, (b"IEND", b"")]
    )


def open_(data: bytes) -> Header:
    found = [chunk for chunk in chunks(data) if chunk[0] not in (b"IDAT", b"fdAT")]
    named, count = dict(found[::-1]), sum(kind == b"fcTL" for kind, _ in found)
    declared, plays = struct.unpack(">II", named.get(b"acTL", bytes(8)))

    def decode() -> Photo:
        if not declared or not count:
            return Photo(np.atleast_3d(imagecodecs.png_decode(data))[None], metadata_of(found))
        if count < declared:
            raise EOFError(f"it has {count} of its {declared} frames")
        frames, durations = zip(*animation(data, named), strict=True)
        return Photo(np.stack(frames), metadata_of(found), durations, plays)

    transfer = named.get(b"cICP", b"").ljust(2, b"\0")[1]
    width, height = struct.unpack_from(">II", named[b"IHDR"])
    return Header(width, height, decode, max(count, 1), transfer=transfer)


def animation(data: bytes, named: dict[bytes, bytes]) -> Iterator[tuple[NDArray, float]]:
    """Each frame as it is shown, and for how long. Of the libraries, none lays 16-bit frames over each other."""
    frames: list[tuple[bytes, list[Chunk]]] = []
    for kind, content in chunks(data):
        if kind == b"fcTL":
            frames.append((content, [(x, named[x]) for x in (b"PLTE", b"tRNS") if x in named]))
        elif kind in (b"IDAT", b"fdAT") and frames:  # a picture before the first frame is for old viewers
            frames[-1][1].append((b"IDAT", content[4:] if kind == b"fdAT" else content))
    canvas, sides = None, struct.unpack_from(">II", named[b"IHDR"])[::-1]
    for control, parts in frames:
        width, height, left, top, delay, rate, disposal, is_blended = struct.unpack_from(">4I2H2B", control, 4)
        if top + height > sides[0] or left + width > sides[1]:
            raise ValueError("a frame lies outside the picture")
        patch = np.atleast_3d(imagecodecs.png_decode(file_of([(b"IHDR", control[4:12] + named[b"IHDR"][8:]), *parts])))
        canvas = np.zeros((*sides, patch.shape[2]), patch.dtype) if canvas is None else canvas
        region = canvas[top : top + height, left : left + width]
        before, region[:] = region.copy(), over(patch, region) if is_blended and patch.shape[2] in (2, 4) else patch
        yield canvas.copy(), 1000 * delay / (rate or 100)
        region[:] = (region, 0, before)[disposal]


def inflated(data: bytes) -> bytes:
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(data, LONGEST_TEXT)
    return b""


def text_of(kind: bytes, body: bytes) -> bytes:
    """From what follows the keyword."""
    if kind != b"iTXt":
        return body if kind == b"tEXt" else inflated(body[1:])
    text = body[2:].split(b"\0", 2)[-1]
    return inflated(text) if body[:1] == b"\1" else text


def metadata_of(found: list[Chunk]) -> Metadata:
    named, said, others = dict(found[::-1]), dict[bytes, bytes](), []
    for kind, content in found:
        keyword, _, body = content.partition(b"\0")
        if kind in TEXT and keyword.startswith(RAW):  # a name, a length, and hexadecimal digits
            with suppress(ValueError, IndexError):
                said[keyword.removeprefix(RAW).lower()] = bytes.fromhex(text_of(kind, body).split(None, 2)[-1].decode())
        elif kind in TEXT and keyword == XMP:
            said[XMP] = xmp.joined(said[XMP], text_of(kind, body)) if XMP in said else text_of(kind, body)
        elif kind in TEXT and keyword == COMMENT and COMMENT not in said:
            said[COMMENT] = text_of(kind, body) if kind == b"iTXt" else text_of(kind, body).decode("latin-1").encode()
        elif kind in TEXT and keyword.startswith((b"exif:thumbnail:", b"exif:Orientation")):
            continue
        elif kind[:1].islower() and kind[3:].islower() and kind not in (b"eXIf", b"pHYs"):  # marked safe to copy
            others.append((kind, content))
    across, down, unit = struct.unpack_from(">IIB", named.get(b"pHYs", b"").ljust(9, b"\0"))
    resources, records = said.get(b"8bim", b""), said.get(b"iptc", b"")
    icc = inflated(named.get(b"iCCP", b"").partition(b"\0")[2][1:]) or said.get(b"icc", b"")
    return Metadata(
        exif=exif.bare(named.get(b"eXIf") or said.get(b"exif") or said.get(b"app1")),
        xmp=said.get(XMP) or said.get(b"xmp", b""),
        icc=icc,
        photoshop=records if records.startswith(b"8BIM") else photoshop.with_iptc(resources, records),
        comment=said.get(COMMENT, b""),
        dpi=resolution(across * 0.0254, down * 0.0254) if unit else None,
        colour_chunks=tuple((kind, x) for kind, x in found if kind in COLOUR or (kind == b"pHYs" and not unit)),
        other_chunks=tuple(others),
        implied_icc=implied_profile(named, bool(icc)),
    )


def implied_profile(named: dict[bytes, bytes], has_icc: bool) -> bytes:
    """The chunks rank as in `COLOUR`, with an embedded profile second. Empty for sRGB."""
    if len(points := named.get(b"cICP", b"")) == 4:
        return colour.from_code_points(points[0], points[1])
    if has_icc or b"sRGB" in named:
        return b""
    gamma = 1e5 / (int.from_bytes(named.get(b"gAMA", b"")) or 45455)
    stored = struct.unpack(">8I", named[b"cHRM"]) if len(named.get(b"cHRM", b"")) == 32 else ()
    primaries = tuple(x / 1e5 for x in stored) if stored and all(stored) else colour.SRGB
    if abs(gamma - 2.2) < 0.03 and np.allclose(primaries, colour.SRGB, atol=0.002):
        return b""
    with suppress(imagecodecs.CmsError):
        return colour.profile(primaries, gamma if b"gAMA" in named else None)
    return b""


def described(said: Metadata) -> Iterator[Chunk]:
    if said.icc:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(said.icc)
    yield from said.colour_chunks
    if said.dpi:
        yield b"pHYs", struct.pack(">IIB", *(round(x / 0.0254) for x in said.dpi), 1)
    if said.exif:
        yield b"eXIf", said.exif
    for keyword, text in ((XMP, said.xmp), (COMMENT, said.comment)):
        if text:
            yield b"iTXt", keyword + bytes(5) + text
    if said.photoshop:
        text = f"\niptc\n{len(said.photoshop):8}\n{said.photoshop.hex(chr(10), -36)}\n".encode()
        yield b"zTXt", RAW + b"iptc\0\0" + zlib.compress(text)
    yield from said.other_chunks


def coded(pixels: NDArray) -> tuple[bytes, bytes]:
    """The header and the compressed rows."""
    pixels = converted(pixels, np.uint16) if pixels.dtype.kind == "f" else pixels.copy()  # with the usual strides
    effort = {"strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.PAETH}
    parts = list(chunks(bytes(imagecodecs.png_encode(pixels, 1, **effort))))
    return parts[0][1], b"".join(x for kind, x in parts if kind == b"IDAT")


def encode(photo: Photo) -> bytes:
    header, rows = coded(photo.pixels)
    parts = [(b"IHDR", header), *described(photo.metadata)]
    if len(photo.frames) == 1:
        parts.append((b"IDAT", rows))
    else:
        parts.append((b"acTL", struct.pack(">II", len(photo.frames), photo.plays)))
        for index, (frame, duration) in enumerate(zip(photo.frames, photo.durations, strict=True)):
            seconds = Fraction(min(duration / 1000, 65535)).limit_denominator(int(65535 / max(1, duration / 1000)) or 1)
            place = struct.pack(">I8s8xHH2x", max(2 * index - 1, 0), header[:8], *seconds.as_integer_ratio())
            pixels = (b"fdAT", struct.pack(">I", 2 * index) + coded(frame)[1]) if index else (b"IDAT", rows)
            parts += [(b"fcTL", place), pixels]
    return file_of(parts)
