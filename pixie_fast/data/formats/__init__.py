"""One module for each format, with `open_(data) -> Header` and, if it can be written, `encode(photo) -> bytes`.

A module, and the libraries that it needs, are imported when a file of its format is first met.
"""

import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Format(NamedTuple):
    title: str
    suffixes: str  # the first is the one that an output is given
    start: bytes = b"(?!)"  # a pattern for a file's first bytes
    holds: str = ""  # what it can be written with
    longest_side: int = 2**31 - 1


FORMATS = {
    "jpeg": Format("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff", "exif xmp icc photoshop comment", 65500),
    "png": Format("PNG", ".png .apng", rb"\x89PNG", "exif xmp icc photoshop comment alpha depth frames"),
    "tiff": Format("TIFF", ".tif .tiff", rb"II[*+]\0|MM\0[*+]", "exif xmp icc photoshop alpha depth"),
    "bmp": Format("BMP", ".bmp", rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0", "alpha"),
    "webp": Format("WebP", ".webp", rb"RIFF....WEBP", "exif xmp icc alpha frames", 16383),
    "gif": Format("GIF", ".gif", rb"GIF8[79]a", "comment alpha frames", 65535),
    "avif": Format("AVIF", ".avif .avifs", rb"....ftyp(....){0,12}avi[fs]", "exif xmp icc alpha frames", 32768),
    "heic": Format("HEIC", ".heic .heif .hif", rb"....ftyp(hei[cxms]|hev[cxms]|mif[12]|msf1)"),
    "raw": Format(
        "camera raw",
        ".dng .cr3 .nef .arw .3fr .cr2 .crw .dcr .erf .iiq .kdc .mef .mos .mrw .nrw .orf .pef .raf .raw .rw2 .rwl .sr2 "
        ".srf .srw .x3f",
        rb"....ftypcrx |FUJIFILMCCD-RAW",
    ),
}
BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes.split()}
UNREADABLE = {".exr", ".hdr", ".jp2", ".jxl", ".pgm", ".ppm", ".psd", ".tga"}  # pictures, to be refused by name


def first_bytes(path: Path) -> bytes:
    if not path.is_file():  # a pipe would never answer
        return b""
    with path.open("rb") as file:
        return file.read(64)


def format_of(path: Path) -> str | None:
    """By its content. But most raw files begin as TIFFs, with a small preview where the picture would be."""
    start = first_bytes(path)
    found = next((name for name, format in FORMATS.items() if re.match(format.start, start, re.DOTALL)), None)
    return "raw" if start and found in ("tiff", None) and BY_SUFFIX.get(path.suffix.lower()) == "raw" else found


def module(format: str) -> ModuleType:
    return import_module(f"{__name__}.{format}")


def holds(format: str, what: str) -> bool:
    return what in FORMATS[format].holds.split()


def titles(written: bool = False) -> str:
    *others, last = (format.title for format in FORMATS.values() if format.holds or not written)
    return f"{', '.join(others)} or {last}"
