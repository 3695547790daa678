"""`pixie-fast enhance` on clips."""

import itertools
import resource
import struct
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import pixie_fast
from pixie_fast.data.metadata import xmp
from pixie_fast.data.video import reader, writer
from pixie_fast.enhancing import footage
from pixie_fast.enhancing.engine import Engine
from pixie_fast.enhancing.steady import Steady

from .conftest import listing, picture
from .test_metadata import packet

SCENES = [picture(seed) // 2 for seed in range(4)]
TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")


def clip(path, frames=SCENES, times=None, pixels="yuv420p", colours=(1, 1, 1, 1), turn=0, tags=(), codec=None):
    """With sound. `times` are in milliseconds."""
    options = {} if path.suffix == ".mkv" else {"movflags": "+faststart+use_metadata_tags"}
    with av.open(str(path), "w", container_options=options) as file:
        file.metadata.update(tags)
        video, sound = (
            file.add_stream(codec or "libx264", 25, {} if codec else {"crf": "1"}),
            file.add_stream("aac", 8000),
        )
        coder = video.codec_context
        (coder.height, coder.width), coder.pix_fmt, coder.time_base = frames[0].shape[:2], pixels, Fraction(1, 1000)
        for name, value in zip(TAGS, colours, strict=True):
            setattr(coder, name, value)
        if turn:
            video.set_display_rotation(turn)
        for rgb, time in zip(frames, times or itertools.count(0, 40), strict=False):
            target = {"dst_colorspace": 6 if colours[0] == 2 else colours[0], "dst_color_range": colours[1]}
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))
            frame = av.video.reformatter.VideoReformatter().reformat(
                frame, format=pixels, interpolation=reader.EXACT, **target
            )
            frame.pts, frame.time_base = time, coder.time_base
            file.mux(video.encode(frame))
        tone = av.AudioFrame.from_ndarray(np.sin(np.arange(2048, dtype=np.float32))[None], "fltp", "mono")
        tone.sample_rate, tone.pts = 8000, 0
        file.mux([*sound.encode(tone), *sound.encode(), *video.encode()])
    return path


def frames_of(path):
    with av.open(str(path)) as file:
        return list(file.decode(video=0))


def rgb_of(path):
    return np.stack([x.to_ndarray(format="rgb24", interpolation=reader.EXACT) for x in frames_of(path)]).astype(float)


def sound_of(path):
    with av.open(str(path)) as file:
        return [(round(float(x.pts * x.time_base), 3), bytes(x)) for x in file.demux(audio=0) if x.size]


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv"])
def test_sound_timestamps_rotation_and_tags_are_kept(suffix, enhance, weights, tmp_path):
    tags = {"title": "Night", "com.apple.quicktime.model": "Phone", "creation_time": "2020-01-02T03:04:05.000000Z"}
    source = clip(tmp_path / f"a{suffix}", times=[0, 33, 110, 141], turn=-90, tags=tags)
    enhance(source, "-o", "out", "--compare")
    output = tmp_path / "out" / source.name
    assert [(x.time, x.rotation) for x in frames_of(output)] == [(x.time, -90) for x in frames_of(source)]
    assert sound_of(output) == sound_of(source) == sound_of(output.with_stem("a-compare"))
    with av.open(str(output)) as file:
        assert tags.items() <= {name.lower(): value.split(";")[0] for name, value in file.metadata.items()}.items()
    low = np.rot90(rgb_of(source), -1, (1, 2))
    want = 255 * pixie_fast.enhance(low / 255, weights=weights)  # the model sees it upright
    assert np.abs(want - low).mean() > 10 > 5 > np.abs(np.rot90(rgb_of(output), -1, (1, 2)) - want).mean()
    assert np.abs(np.rot90(rgb_of(output.with_stem("a-compare")), -1, (1, 2)) - np.dstack([low, want])).mean() < 6


@pytest.mark.parametrize(
    ("pixels", "colours", "size"),
    [
        ("yuv420p", (1, 1, 1, 1), (40, 48)),
        ("yuv420p", (6, 2, 12, 13), (40, 48)),
        ("yuv420p", (2, 0, 2, 2), (40, 48)),
        ("yuv422p10le", (9, 1, 9, 14), (40, 48)),
        ("yuv420p10le", (9, 1, 9, 14), (40, 64)),
        ("yuv444p", (5, 1, 5, 6), (33, 47)),
    ],
)
def test_colours_depth_and_their_tags_are_kept(pixels, colours, size, enhance, tmp_path):
    flat = [np.full((*size, 3), colour, np.uint8) for colour in ((200, 40, 30), (6, 6, 6), (255, 255, 255))]
    source = clip(tmp_path / "a.mp4", flat, pixels=pixels, colours=colours)
    enhance(source, "-o", "b.mp4", "--strength=0")
    for old, new in zip(frames_of(source), frames_of(tmp_path / "b.mp4"), strict=True):
        assert [getattr(new, name) for name in TAGS] == [getattr(old, name) for name in TAGS]
        assert (new.format.name, new.width, new.height) == (old.format.name, old.width, old.height)
    with av.open(str(tmp_path / "b.mp4")) as file:
        assert file.streams.video[0].codec_context.name == ("hevc" if size[1] == 64 else "h264")
    np.testing.assert_allclose(rgb_of(tmp_path / "b.mp4").mean((1, 2)), rgb_of(source).mean((1, 2)), atol=1.3)
    with (opened := reader.Clip(source)).opened() as parts:
        seen = [255 / reader.WHITE * frame.pixels[9, 9] for _, frame in opened.contents(*parts) if frame]
    np.testing.assert_allclose(seen, [x[0, 0] for x in flat], atol=1.5)


def test_strip_gps(enhance, tmp_path):
    place = "+51.4500-002.6000/"
    source = clip(
        tmp_path / "a.mov", tags={"location": place, "com.apple.quicktime.location.ISO6709": place, "title": "Night"}
    )
    said = packet('e:GPSLatitude="51,27N"')
    source.write_bytes(source.read_bytes() + struct.pack(">I4s", 24 + len(said), b"uuid") + xmp.BOX + said)
    enhance(source, "-o", "kept.mov")
    enhance(source, "-o", "stripped.mov", "--strip-gps")
    kept, stripped = ((tmp_path / name).read_bytes() for name in ("kept.mov", "stripped.mov"))
    assert place.encode() in kept and said in kept
    assert [x for x in (b"51.45", b"51,27", b"loci", b"Night", "café".encode()) if x in stripped] == [
        b"Night",
        "café".encode(),
    ]


def test_subtitles_and_chapters_are_kept_without_a_drones_position(enhance, tmp_path):
    (tmp_path / "a.srt").write_text(
        "1\n00:00:00,000 --> 00:00:00,040\nHello\n\n2\n00:00:00,050 --> 00:00:00,090\n[latitude: 51.4]\n"
    )
    chapter = {"id": 1, "start": 0, "end": 80, "time_base": Fraction(1, 1000), "metadata": {"title": "One"}}
    with (
        av.open(clip(tmp_path / "a.mkv")) as film,
        av.open(tmp_path / "a.srt") as text,
        av.open(tmp_path / "b.mkv", "w") as both,
    ):
        both.set_chapters([chapter])
        for source, stream in [(x, both.add_stream_from_template(x.streams[0])) for x in (film, text)]:
            for item in filter(lambda item: item.size, source.demux(source.streams[0])):
                item.stream = stream
                both.mux(item)
    for options, lines in (([], [b"Hello", b"[latitude: 51.4]"]), (["--strip-gps"], [b"Hello"])):
        enhance("b.mkv", "-o", "c.mkv", "--overwrite", *options)
        with av.open(tmp_path / "c.mkv") as file:
            assert [x["metadata"] for x in file.chapters()] == [{"title": "One"}]
            assert [bytes(x) for x in file.demux(subtitles=0) if x.size] == lines


def test_bad_clips_are_named_and_the_rest_are_done(enhance, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, transfer in (("pq.mp4", 16), ("hlg.mov", 18)):
        clip(folder / name, pixels="yuv420p10le", colours=(9, 1, 9, transfer))
    for name in ("cut.mp4", "cut.mkv"):
        data = clip(folder / name, SCENES * 8).read_bytes()
        (folder / name).write_bytes(data[: len(data) // 2])
    clip(folder / "alpha.mkv", pixels="yuva420p", codec="ffv1")
    clip(folder / "good.mp4")
    (folder / "text.mp4").write_text("<html>")
    (folder / "empty.mov").touch()
    causes = {"pq.mp4": "HDR (PQ)", "hlg.mov": "HDR (HLG)", "cut.mp4": "truncated", "cut.mkv": "truncated"}
    causes |= {"alpha.mkv": "transparency", "text.mp4": "not an MP4", "empty.mov": "is empty"}
    lines = enhance("in", "-o", "out", fails=True).splitlines()
    assert len(lines) == len(causes) and listing(tmp_path / "out") == ["good.mp4"]
    for name, cause in causes.items():
        assert any(f"in/{name}" in line and cause in line for line in lines), (name, lines)
    assert "name an MP4, MOV or MKV file" in enhance("in/good.mp4", "-o", "a.png", fails=True)
    with pytest.raises(ValueError, match="is a video"):
        pixie_fast.enhance(folder / "good.mp4")


@pytest.mark.parametrize(("limit", "value"), [("MOST_PIXELS", 40 * 48 - 1), ("MOST_HOURS", 1e-5)])
def test_limits(limit, value, enhance, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, limit, value)
    assert "past the limit" in enhance(clip(tmp_path / "a.mp4"), "-o", "b.mp4", fails=True)


def test_an_interrupted_clip_leaves_nothing(enhance, tmp_path, monkeypatch):
    calls, call = itertools.count(), Steady.__call__

    def interrupted(self, frame):
        assert not (tmp_path / "out/a.mp4").exists()
        if next(calls) == 9:
            raise KeyboardInterrupt
        return call(self, frame)

    monkeypatch.setattr(Steady, "__call__", interrupted)
    assert enhance(clip(tmp_path / "a.mp4", SCENES * 4), "-o", "out", fails=True) == 130
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_write_that_is_cut_short_leaves_nothing(suffix, enhance, tmp_path):
    source, limits = clip(tmp_path / f"a.{suffix}"), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
        said = enhance(source, "-o", "out", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"out/a.{suffix} cannot be written: File too large" in said and not list((tmp_path / "out").iterdir())


def test_frames_stream_through_threads_of_their_own(enhance, tmp_path, monkeypatch):
    events, contents, call, encode = [], reader.Clip.contents, Steady.__call__, writer.Writer.encode

    def log(step):
        events.append((step, threading.get_ident()))

    monkeypatch.setattr(reader.Clip, "contents", lambda *x: (log(1) or item for item in contents(*x)))
    monkeypatch.setattr(Steady, "__call__", lambda *x: log(0) or call(*x))
    monkeypatch.setattr(writer.Writer, "encode", lambda *x: log(-1) or encode(*x))
    enhance(clip(tmp_path / "a.mp4", SCENES * 8), "-o", "b.mp4")
    assert len(set(events)) == len({thread for _, thread in events}) == 3
    assert 1 < max(itertools.accumulate(step for step, _ in events)) <= 2 * footage.LEAD + 2


def test_video_names_its_extra(enhance, tmp_path, monkeypatch):
    source = clip(tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, reader.__name__)
    assert "'.[video]'" in enhance(source, "-o", "out", fails=True)


class Jumpy(torch.nn.Module):
    """Like the real model, it chooses an exposure for the whole frame, and noise moves that choice."""

    def __init__(self, model):
        super().__init__()
        self.gain, self.config = torch.nn.Parameter(torch.tensor(0.4)), model.config

    def forward(self, image):
        return image * self.gain / image[image > 0].mean() * (1 + 0.05 * torch.sin(1e4 * image[..., 0, :].sum()))


@pytest.fixture
def jumpy(weights):
    return Engine(Jumpy(pixie_fast.PixIE.from_pretrained(weights)))


def noisy(scene, count):
    noise = np.random.default_rng(0).normal(0, 4, (count, *scene.shape))
    return (scene + noise).clip(0, 255).round().astype(np.uint8)


@pytest.mark.parametrize("bars", [0, 96])
def test_a_still_scene_does_not_flicker_and_a_cut_does_not_bleed(bars, jumpy):
    first, second = noisy(picture(0, (64, 96)) / 8, 20), noisy(picture(1, (64, 96)) / 8, 3)
    first, second = (np.pad(x, [(0, 0), (0, 0), (bars, bars), (0, 0)]) for x in (first, second))
    alone = [Steady(jumpy, 255)(frame) for frame in (*first, second[0])]
    lit = list(map(Steady(jumpy, 255), [*first, *second]))
    assert np.abs(np.diff([x.mean() for x in alone[:20]])).max() > 2
    assert np.abs(np.diff([x.mean() for x in lit[:20]])).max() < 1
    np.testing.assert_array_equal(lit[20], alone[20])


class Gain:
    """An engine that has no flicker to remove."""

    device = torch.device("cpu")

    def __call__(self, low):
        return 5 * low


def test_a_moving_light_leaves_no_trail():
    frames = np.full((8, 128, 128, 3), 10, np.uint8)
    for index, frame in enumerate(frames):
        frame[40:60, 13 * index : 13 * index + 20] = 40
    np.testing.assert_allclose(list(map(Steady(Gain(), 255), frames)), 5 * frames, atol=6)  # of a step of 150


def test_a_slow_fade_is_followed():
    levels, steady = np.linspace(5, 25, 400), Steady(Gain(), 65535)
    lit = np.array([steady(np.full((16, 16, 3), 257 * level, np.uint16)).mean() / 257 for level in levels])
    assert np.abs(lit - 5 * levels).max() < 7 and np.abs(np.diff(lit)).max() < 1
