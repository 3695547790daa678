"""A picture file in memory, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import NDArray

from .metadata import Metadata

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # by their code points in ITU-T H.273


@dataclass(frozen=True)
class Photo:
    frames: NDArray  # [N, H, W, 1 to 4], with straight alpha; uint8, uint16 or float32
    metadata: Metadata = field(default_factory=Metadata)
    durations: tuple[float, ...] = ()  # of an animation's frames, in milliseconds
    plays: int = 0  # 0 is for ever
    left_out: tuple[str, ...] = ()  # what else its file holds, such as "an HDR gain map"

    @property
    def pixels(self) -> NDArray:
        return self.frames[0]


class Header(NamedTuple):
    """What is known of a file before its pixels are decoded."""

    width: int
    height: int
    decode: Callable[[], Photo]
    frames: int = 1
    pages: int = 1
    deep: bool = False  # these two are set where they decide the output's format
    alpha: bool = False
    transfer: int = 0  # its code point, if the file gives one
    orientation: int = 0  # if the container decides it, whatever EXIF and XMP say
    upright: bool = False  # whether `decode` applies that itself
