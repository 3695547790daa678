"""What reading and writing files adds to the model's time, and the rate that they could sustain without it."""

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
from pixie_fast.enhancing import api, footage, plan, run
from pixie_fast.enhancing.engine import Engine
from pixie_fast.enhancing.options import Options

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


CASES: dict[str, tuple[int, Callable[[Path], Path]]] = {  # each with its number of pictures
    "16 JPEGs of 600 x 400": (16, lambda folder: photos(folder / "in", 16, 600, 400, "jpg")),
    "16 PNGs of 600 x 400": (16, lambda folder: photos(folder / "in", 16, 600, 400, "png")),
    "a HEIC of 4032 x 3024": (1, heic),
    "8 frames of 1920 x 1080": (8, lambda folder: clip(folder, 8)),
}


def timed(source: Path, engine: Engine) -> tuple[float, float]:
    """Seconds on the clock and of all cores, from the plan to the last file."""
    start = time.perf_counter(), time.process_time()
    tally = run.enhance_files(plan.plan([source], source.with_name("out"), False), Options(True), lambda: engine)
    assert not tally.failed
    return time.perf_counter() - start[0], time.process_time() - start[1]


def measure(source: Path, engine: Engine) -> tuple[float, float, float]:
    """The whole run, the model's calls in it, and the core-seconds of a run that replays the model's results."""
    spent, results = [], []

    def recorded(step: Step) -> Step:
        return lambda self, pixels: results.append(result := step(self, pixels)) or result  # type: ignore[func-returns-value]

    def clocked(self: Engine, images: Any, call: Step = Engine.__call__) -> Any:
        start = time.perf_counter()
        result = call(self, images)
        spent.append(time.perf_counter() - start)
        return result

    owner = footage.Steady if source.suffix == ".mp4" else Engine  # on a GPU, a clip is steadied there too
    with mock.patch.object(Engine, "__call__", clocked), mock.patch.object(owner, "__call__", recorded(owner.__call__)):
        whole = timed(source, engine)[0]
    with mock.patch.object(owner, "__call__", lambda self, pixels: results.pop(0)):
        return whole, sum(spent), timed(source, engine)[1]


def main(only: Annotated[str, typer.Argument(help="Only the rows whose name has this text.")] = "") -> None:
    engine = Engine(api.load(None, devices.choose("cpu")))
    print(f"{'':26}{'whole':>9}{'model':>9}{'added':>8}{'files, core-seconds':>21}{'pictures a second a core':>26}")
    for name, (count, make) in CASES.items():
        if only in name:
            with tempfile.TemporaryDirectory() as scratch:
                whole, model, files = measure(make(Path(scratch)), engine)
            print(
                f"{name:26}{whole:9.2f}{model:9.2f}{whole / model - 1:8.1%}{files:21.2f}{count / files:26.1f}",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
