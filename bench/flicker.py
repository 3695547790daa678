"""How far a clip's mean brightness moves between frames, on a still scene with noise, and what a cut carries over."""

import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import av
import numpy as np
import typer
from PIL import Image

import pixie_fast
from bench.commands import command
from pixie_fast.cli.enhance import SAMPLE
from pixie_fast.data.video.reader import EXACT

SIZE, NOISE, STILL = (300, 200), 4, 24


def frames_of(path: Path) -> list[np.ndarray]:
    with av.open(path) as file:
        return [np.asarray(x.to_ndarray(format="rgb24", interpolation=EXACT)) for x in file.decode(video=0)]


def main(photo: Path = SAMPLE) -> None:
    """The photo with new noise in each frame, and then a cut to it upside down and at half its brightness."""
    with Image.open(photo) as image, tempfile.TemporaryDirectory() as scratch:
        scene, rng = np.asarray(image.convert("RGB").resize(SIZE)), np.random.default_rng(0)
        with av.open(source := Path(scratch) / "in.mp4", "w") as file:
            stream = file.add_stream("libx264", 30, {"crf": "23", "g": "8"}, width=SIZE[0], height=SIZE[1])
            for clean in [scene] * STILL + [scene[::-1] / 2] * 2:
                noisy = rng.normal(clean, NOISE, clean.shape).clip(0, 255).round().astype(np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(noisy))))
            file.mux(stream.encode())
        command("enhance", source, "-o", output := source.with_stem("out"))
        alone = np.array([pixie_fast.enhance(x).mean() for x in frames_of(source)])
        steady = np.array([x.mean() for x in frames_of(output)])
    for name, means in (("frame by frame", alone), ("as a clip", steady)):
        print(f"{name:16} largest step {np.abs(np.diff(means[:STILL])).max():.2f}, after the cut {means[STILL]:.2f}")


if __name__ == "__main__":
    typer.run(main)
