"""Video clips. Telling one from other files needs no decoder."""

import re
from pathlib import Path

from .. import formats

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}  # that can be written
SUFFIXES = {*CONTAINERS, ".3gp", ".webm", ".avi", ".m2ts", ".mpg", ".mts", ".wmv"}  # from AVI on, named as unsupported
STARTS = {"mov": rb"....(ftyp|moov|mdat|wide|free|skip|pnot)", "matroska": rb"\x1a\x45\xdf\xa3"}


def container_of(path: Path) -> str | None:
    """By its content. FFmpeg reads MP4 as MOV."""
    start = formats.first_bytes(path) if formats.format_of(path) is None else b""
    return next((name for name, pattern in STARTS.items() if re.match(pattern, start, re.DOTALL)), None)
