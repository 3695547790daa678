"""Photoshop's image resources, in which JPEG and TIFF files keep IPTC captions, keywords and clipping paths."""

import struct
from collections.abc import Iterator

SIGNATURES = (b"8BIM", b"AgHg", b"DCSR", b"MeSa", b"PHUT")  # Photoshop's, Lightroom's and others'
IPTC = 0x404
COPIES = (0x409, 0x40C, 0x40F, 0x422, 0x423, 0x424)  # thumbnails, and second copies of the profile, EXIF and XMP


def resources(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's number, its content, and all of its bytes."""
    at = 0
    while data[at : at + 4] in SIGNATURES and at + 12 <= len(data):
        start = at + 12 + data[at + 6] // 2 * 2
        end = start + int.from_bytes(data[start - 4 : start])
        yield int.from_bytes(data[at + 4 : at + 6]), data[start:end], data[at:end] + bytes((end - at) % 2)
        at = end + (end - at) % 2


def without_copies(data: bytes) -> bytes:
    return b"".join(whole for number, _, whole in resources(data) if number not in COPIES)


def iptc(data: bytes) -> bytes:
    return next((content for number, content, _ in resources(data) if number == IPTC), b"")


def with_iptc(data: bytes, records: bytes) -> bytes:
    """Adds them, unless it has its own."""
    if not records or iptc(data):
        return data
    return struct.pack(">4sHHI", b"8BIM", IPTC, 0, len(records)) + records + bytes(len(records) % 2) + data
