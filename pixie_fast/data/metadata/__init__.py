"""What a file says besides its pixels. It travels as bytes, and only what is no longer true is edited."""

from dataclasses import dataclass, replace
from typing import Self

from . import exif, photoshop, xmp


def resolution(across: float, down: float) -> tuple[float, float] | None:
    """In dots per inch, if every format can hold it."""
    return (across, down) if 1 <= across < 65535 and 1 <= down < 65535 else None


@dataclass(frozen=True)
class Metadata:
    exif: bytes = b""  # a TIFF structure
    xmp: bytes = b""
    icc: bytes = b""
    photoshop: bytes = b""  # its resources, IPTC among them
    comment: bytes = b""
    dpi: tuple[float, float] | None = None
    format: str = ""  # the rest can be written only to a file of this format
    colour_chunks: tuple[tuple[bytes, bytes], ...] = ()  # each with its type
    other_chunks: tuple[tuple[bytes, bytes], ...] = ()
    implied_icc: bytes = b""  # tells any other format what the colour chunks, or a camera's EXIF, tell this one

    def orientation(self) -> int:
        return exif.orientation(self.exif) or xmp.orientation(self.xmp) or 1

    def turned(self, orientation: int, width: int, height: int) -> Self:
        """For the picture of this size once it is upright, without the thumbnails and maps of its old pixels."""
        return replace(
            self,
            exif=exif.turned(self.exif, orientation, width, height),
            xmp=xmp.turned(self.xmp, orientation),
            photoshop=photoshop.without_copies(self.photoshop),
            dpi=self.dpi[::-1] if self.dpi and orientation > 4 else self.dpi,
        )

    def sized(self, width: int, height: int) -> Self:
        return replace(self, exif=exif.sized(self.exif, width, height), xmp=xmp.sized(self.xmp, width, height))

    def without_position(self) -> Self:
        """Makers' own chunks go too, since action cameras and drones keep the position in them."""
        text = [(kind, x) for kind, x in self.other_chunks if kind in (b"tEXt", b"zTXt", b"iTXt")]
        kept = tuple((kind, x) for kind, x in text if not xmp.POSITION.search(x.partition(b"\0")[0].decode("latin-1")))
        return replace(
            self, exif=exif.without_position(self.exif), xmp=xmp.without_position(self.xmp), other_chunks=kept
        )

    def for_format(self, format: str) -> Self:
        if format == self.format:
            return self
        return replace(self, icc=self.implied_icc or self.icc, colour_chunks=(), other_chunks=(), implied_icc=b"")
