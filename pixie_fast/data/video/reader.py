"""Reads a clip through PyAV: RGB frames, and its other streams as they are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..images import reading
from ..metadata import xmp
from ..photo import HDR_TRANSFERS
from ..pixels import Unsupported
from . import container_of

try:
    import av
    from av.video.reformatter import Interpolation, VideoReformatter
except ImportError as error:
    raise Unsupported("video needs the `video` extra: in the checkout, run pip install '.[video]'") from error

MOST_PIXELS, MOST_HOURS = 8192 * 4320, 24
RGB, WHITE = "gbrp16le", 255 << 8  # FFmpeg widens by a shift
# Its default rounding is off by up to two grey levels, which the model would multiply.
EXACT = (
    Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
RGB_MATRIX, BT709, UNSPECIFIED, BT601, MATRICES = 0, 1, 2, 6, (1, 4, 5, 6, 7, 9)  # code points of ITU-T H.273
LIMITED, FULL = 1, 2


class Frame(NamedTuple):
    pixels: NDArray  # [H, W, 3] as stored, uint16 up to WHITE
    pts: int
    duration: int


class Clip:
    """A file that has passed every check that needs only its first frame decoded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as (file, stream), reading(path):
            width, height = stream.codec_context.width, stream.codec_context.height
            if width * height > MOST_PIXELS:
                raise Unsupported(f"{width} x {height} is past the limit for video, 8192 x 4320")
            if (seconds := (file.duration or 0) / av.time_base) > 3600 * MOST_HOURS:
                raise Unsupported(f"{seconds / 3600:.1f} hours are past the limit of {MOST_HOURS}")
            if (first := next(file.decode(stream), None)) is None:
                raise EOFError("it has no frames")
            self.first: Any = first
            check_kind(first, stream)
        with self.opened() as (file, stream), reading(path):
            self.xmp = xmp.without(file.metadata.get("xmp", "").encode(errors="surrogateescape"), xmp.STALE)
            self.count = count_frames(file, stream)
        self.turns = round(first.rotation / 90) % 4  # anticlockwise, to be upright
        guess = BT709 if first.width >= 1280 or first.height > 576 or first.format.is_rgb else BT601  # as players do
        self.matrix = first.colorspace if first.colorspace in MATRICES else guess
        is_full = first.color_range == FULL and not first.format.is_rgb
        self.range = FULL if is_full or first.format.name.startswith("yuvj") else LIMITED

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any]]:
        """The file, and its stream of pictures."""
        with ExitStack() as stack:
            with reading(self.path):
                if not self.path.stat().st_size:
                    raise Unsupported("it is empty")
                if (container := container_of(self.path)) is None:
                    raise Unsupported("it is not an MP4, MOV or MKV file, or its header is damaged")
                options = {"export_xmp": "1"} if container == "mov" else {}
                file = stack.enter_context(
                    av.open(str(self.path.absolute()), format=container, container_options=options)
                )
                if len(streams := [x for x in file.streams.video if not is_cover(x)]) != 1:
                    raise Unsupported(f"it holds {len(streams)} videos" if streams else "it holds no video")
                if streams[0].codec_context is None:
                    raise Unsupported("there is no decoder for its video")
                streams[0].codec_context.thread_type = "AUTO"
            yield file, streams[0]

    def contents(self, file: Any, stream: Any) -> Iterator[tuple[list[Any], Frame | None]]:
        """Each frame, with the other streams' packets that come before it. The last packets have no frame."""
        reformatter, last, packets = VideoReformatter(), None, []
        options: dict[str, Any] = {"width": self.first.width, "height": self.first.height, "interpolation": EXACT}
        options |= {} if self.first.format.is_rgb else {"src_colorspace": self.matrix, "src_color_range": self.range}
        with reading(self.path):
            for packet in file.demux():
                if packet.stream.index != stream.index:
                    packets += [packet] * bool(packet.size)
                    continue
                for frame in packet.decode():
                    if frame.is_corrupt or frame.decode_error_flags:
                        raise EOFError(f"the frame at {frame.time or 0:.2f} s cannot be decoded")
                    pts = frame.best_effort_timestamp or 0
                    last = pts if last is None else max(pts, last + 1)  # an encoder takes no time twice
                    pixels = reformatter.reformat(frame, format=RGB, **options).to_ndarray()
                    yield packets, Frame(np.asarray(pixels), last, frame.duration)
                    packets = []
        yield packets, None


def is_cover(stream: Any) -> bool:
    return stream.type == "video" and bool(stream.disposition & av.stream.Disposition.attached_pic)


def check_kind(frame: Any, stream: Any) -> None:
    is_dolby = "dovi_conf" in stream.codec_context.coded_side_data
    if name := HDR_TRANSFERS.get(frame.color_trc, "Dolby Vision" * is_dolby):
        raise Unsupported(f"it is HDR ({name}), so export it as SDR first")
    if any(x.is_alpha for x in frame.format.components) or stream.metadata.get("alpha_mode") == "1":
        raise Unsupported("it is a video with transparency")
    if frame.colorspace not in (RGB_MATRIX, UNSPECIFIED, *MATRICES):
        raise Unsupported(f"its colour matrix, number {frame.colorspace}, is not supported")


def count_frames(file: Any, stream: Any) -> int:
    """Reads every packet, which finds a truncation before the model has spent hours on the rest."""
    count, end = 0, Fraction(0)
    for packet in file.demux():
        if packet.is_corrupt:
            raise EOFError("it ends inside a frame")
        if packet.size and packet.pts is not None:
            count += packet.stream.index == stream.index and not packet.is_discard
            end = max(end, (packet.pts + (packet.duration or 0)) * fraction(packet.time_base))
    is_cut = any(x.pos + x.size > file.size for x in stream.index_entries)
    if is_cut or (file.format.name.startswith("matroska") and end < (file.duration or 0) / av.time_base - 0.25):
        raise EOFError(f"it ends after {float(end):.2f} s")
    return count


def fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)
