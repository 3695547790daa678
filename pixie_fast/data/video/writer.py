"""Writes a clip again, with other frames and all else that it holds."""

import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..metadata import xmp
from .reader import EXACT, RGB, UNSPECIFIED, Clip, Frame, VideoReformatter, av, is_cover

FIELD_ORDERS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
NARROWEST_HEVC = 64  # on a narrower picture, x265 writes past its buffers
NOT_COPIED = re.compile(
    "xmp|encoder|major_brand|minor_version|compatible_brands|vendor_id|(BPS|DURATION|NUMBER_OF_|_STAT).*", re.IGNORECASE
)
POSITION = re.compile("location|gps|xyz|latitude|longitude", re.IGNORECASE)
POSITION_IN_SUBTITLE = re.compile(rb"GPS ?[(:]|latitude ?:", re.IGNORECASE)  # as drones write it


@contextmanager
def created(path: Path, container: str, packet: bytes) -> Iterator[Any]:
    """FFmpeg writes no XMP `packet` to MP4 or MOV, so it is added as a last box."""
    out = av.open(str(path.absolute()), "w", container)
    try:
        yield out
    except BaseException:
        with suppress(av.FFmpegError):  # which would hide the cause
            out.close()
        raise
    out.close()
    if packet and container != "matroska":
        with path.open("ab") as file:
            file.write(struct.pack(">I4s", 24 + len(packet), b"uuid") + xmp.BOX + packet)


class Writer:
    """H.264, or HEVC for over 8 bits. `left_out` names what the source holds and the output will not."""

    def __init__(self, out: Any, clip: Clip, file: Any, stream: Any, size: tuple[int, int], strip_gps: bool) -> None:
        self.out, self.clip, self.strip_gps, self.time_base = out, clip, strip_gps, stream.time_base
        self.reformatter, self.durations = VideoReformatter(), dict[int, int]()
        self.streams, self.left_out = dict[int, Any](), list[str]()
        for source in file.streams:
            added = self.add_video(stream, *size) if source.index == stream.index else self.add_copy(source)
            if added is not None:
                self.streams[source.index], added.disposition = added, source.disposition
                added.metadata.update(self.tags(source.metadata))
        self.video = self.streams[stream.index]
        known = {"spherical": "its 360-degree projection", "stereo_3d": "its 3D layout", "icc_profile": "a profile"}
        self.left_out += [known[name] for name in stream.codec_context.coded_side_data if name in known]
        self.left_out += ["XMP"] * bool(clip.xmp and out.format.name == "matroska")
        out.metadata.update(tags := self.tags(file.metadata))
        out.set_chapters(file.chapters())
        if out.format.name != "matroska":  # Apple's and Android's own tags need the second flag
            out.container_options["movflags"] = "+faststart" + "+use_metadata_tags" * any("." in name for name in tags)
        out.start_encoding()

    def tags(self, tags: dict[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in tags.items() if not NOT_COPIED.fullmatch(name)}
        if "creation_time" in kept:  # a file that has it twice gives both
            kept["creation_time"] = kept["creation_time"].partition(";")[0]
        return {name: value for name, value in kept.items() if not (self.strip_gps and POSITION.search(name))}

    def add_video(self, source: Any, width: int, height: int) -> Any:
        first, old = self.clip.first, source.codec_context
        deep, is_grey = first.format.components[0].bits > 8, len(first.format.components) == 1
        across, down = (1, 1) if is_grey else (first.format.chroma_width(2), first.format.chroma_height(2))
        chroma = "444" if across == 2 or width % 2 else "422" if down == 2 or height % 2 else "420"
        options = {"crf": "18", "preset": "veryfast"}
        if hevc := deep and width >= NARROWEST_HEVC:
            options["x265-params"] = "log-level=none"
        elif first.interlaced_frame:
            options["x264-params"] = f"{FIELD_ORDERS.get(old.field_order, 'tff')}=1"
        stream = self.out.add_stream("libx265" if hevc else "libx264", source.guessed_rate or 30, options)
        new = stream.codec_context
        new.width, new.height, new.pix_fmt = width, height, f"yuv{chroma}p" + "10le" * deep
        new.time_base = stream.time_base = self.time_base
        new.thread_type, new.color_primaries, new.color_trc = "AUTO", first.color_primaries, first.color_trc
        new.colorspace = (
            UNSPECIFIED if first.colorspace == UNSPECIFIED and not first.format.is_rgb else self.clip.matrix
        )
        new.color_range, new.chroma_sample_location = first.color_range and self.clip.range, first.chroma_location
        with warnings.catch_warnings(action="ignore"):  # PyAV announces that it will give the container's alone
            if aspect := source.sample_aspect_ratio or old.sample_aspect_ratio:
                new.sample_aspect_ratio = stream.sample_aspect_ratio = aspect
        if matrix := old.coded_side_data.get("display_matrix") or first.side_data.get("DISPLAYMATRIX"):
            stream.set_display_matrix(struct.unpack("9i", bytes(matrix)))
        if hevc and self.out.format.name != "matroska":
            new.codec_tag = "hvc1"  # the only tag that Apple's players accept
        return stream

    def add_copy(self, source: Any) -> Any:
        """Sound that the container cannot hold is an error. FFmpeg makes tracks of timecode and chapters anew."""
        is_chapters = 0 < source.frames == len(source.container.chapters())
        if source.type == "data" and ("timecode" in source.metadata or is_chapters):
            return None
        codec = source.codec_context and source.codec_context.codec.canonical_name
        if source.type == "attachment" and self.out.format.name == "matroska":
            return self.out.add_stream_from_template(source)
        if source.type in ("audio", "subtitle") and codec:
            try:
                return self.out.add_stream_from_template(source, opaque=True)
            except ValueError as error:
                if source.type == "audio":
                    raise ValueError(f"it cannot hold {codec} sound, so name an MKV file") from error
        self.left_out.append("a cover picture" if is_cover(source) else f"a track of {source.type}")
        return None

    def copy(self, packets: list[Any]) -> None:
        for packet in packets:
            is_subtitle, stream = packet.stream.type == "subtitle", self.streams.get(packet.stream.index)
            if stream is None or (self.strip_gps and is_subtitle and POSITION_IN_SUBTITLE.search(bytes(packet))):
                continue
            twin: Any = av.Packet(bytes(packet))  # muxing changes it, and another writer may need it
            for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                setattr(twin, name, getattr(packet, name))
            for side_data in packet.iter_sidedata():
                twin.set_sidedata(side_data)
            twin.stream = stream
            self.out.mux(twin)

    def encode(self, frame: Frame | None) -> None:
        """None ends the video."""
        for packet in self.video.encode(frame and self.coded(frame)):
            packet.duration = self.durations.pop(packet.pts, 0)
            self.out.mux(packet)

    def coded(self, frame: Frame) -> Any:
        rgb, codec = av.VideoFrame.from_ndarray(frame.pixels, RGB), self.video.codec_context
        colours = {"dst_colorspace": self.clip.matrix, "dst_color_range": self.clip.range}
        result = self.reformatter.reformat(rgb, format=codec.pix_fmt, interpolation=EXACT, **colours)
        result.pts, result.time_base, self.durations[frame.pts] = frame.pts, self.time_base, frame.duration
        return result
