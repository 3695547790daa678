"""What reading and writing files adds to the model's time, and the rate that they could sustain without it."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import av
import pillow_heif
import typer
from PIL import Image

from bench.commands import photo, photos
from pixie_fast.core import devices
from pixie_fast.enhancing import plan, run
from pixie_fast.enhancing.engine import Engine
from pixie_fast.enhancing.options import Options
from pixie_fast.enhancing.steady import Steady
from pixie_fast.model.pixie import for_photos

Step = Callable[[Any, Any], Any]


def heic(folder: Path) -> Path:
    """In tiles, as a phone codes it."""
    options = {"quality": 60, "tile_size": 512, "enc_params": {"preset": "ultrafast"}}
    pillow_heif.from_pillow(Image.fromarray(photo(4032, 3024))).save(path := folder / "a.heic", **options)
    return path


def clip(folder: Path, frames: int) -> Path:
    pictures = [av.VideoFrame.from_ndarray(photo(1920, 1080, seed)).reformat(format="yuv420p") for seed in range(4)]
    with av.open(path := folder / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast"}, width=1920, height=1080, bit_rate=16_000_000)
        for index in range(frames):
            pictures[index % 4].pts = index
            file.mux(stream.encode(pictures[index % 4]))
        file.mux(stream.encode())
    return path


# How each input is made, and how many pictures it has with the model and without it.
CASES: dict[str, tuple[Callable[[Path, int], Path], int, int]] = {
    "JPEGs of 600 x 400": (lambda folder, count: photos(folder / "in", count, 600, 400, "jpg"), 8, 200),
    "PNGs of 600 x 400": (lambda folder, count: photos(folder / "in", count, 600, 400, "png"), 8, 200),
    "a HEIC of 4032 x 3024": (lambda folder, count: heic(folder), 1, 1),
    "a clip of 1920 x 1080": (clip, 4, 120),
}


def timed(source: Path, engine: Engine) -> tuple[float, float]:
    """Seconds on the clock and of all cores, from the plan to the last file."""
    start = time.perf_counter(), time.process_time()
    tally = run.enhance_files(plan.plan([source], source.with_name("out"), False), Options(True), lambda: engine)
    assert not tally.failed
    return time.perf_counter() - start[0], time.process_time() - start[1]


def measure(short: Path, long: Path, engine: Engine) -> tuple[float, float, float]:
    """A whole run, the model's calls in it, and the core-seconds of a longer run that only repeats their results."""
    owner = Steady if short.suffix == ".mp4" else Engine  # beside a GPU, a clip is steadied there too
    spent, results = [], []

    def clocked(self: Engine, images: Any, call: Step = Engine.__call__) -> Any:
        start = time.perf_counter()
        result = call(self, images)
        spent.append(time.perf_counter() - start)
        return result

    with mock.patch.object(Engine, "__call__", clocked):

        def recorded(self: Any, pixels: Any, call: Step = owner.__call__) -> Any:
            results.append(call(self, pixels))
            return results[-1]

        with mock.patch.object(owner, "__call__", recorded):
            whole = timed(short, engine)[0]
    repeated = itertools.cycle(results)
    with mock.patch.object(owner, "__call__", lambda self, pixels: next(repeated)):
        return whole, sum(spent), timed(long, engine)[1]


def main(only: Annotated[str, typer.Argument(help="Only the rows whose name has this text.")] = "") -> None:
    engine = Engine(for_photos(None, devices.choose("cpu")))
    print(f"{'':24}{'whole, s':>10}{'model, s':>10}{'added':>8}{'core-ms of files for each picture':>36}")
    for name, (make, few, many) in CASES.items():
        if only in name:
            with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
                whole, model, files = measure(make(Path(first), few), make(Path(second), many), engine)
            print(f"{name:24}{whole:10.2f}{model:10.2f}{whole / model - 1:8.1%}{1e3 * files / many:36.1f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
