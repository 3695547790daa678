"""Times what users call, from start to finish, with the bundled weights. It needs the Hugging Face Hub."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)

import numpy as np
import torch
import typer
from PIL import Image

import pixie_fast
from pixie_fast.cli.enhance import SAMPLE
from pixie_fast.reference.encoder import DINOV2


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def python(*arguments: object) -> float:
    command = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL))


def command(*arguments: object) -> float:
    return python("-m", "pixie_fast", *arguments)


def photo(width: int, height: int, seed: int = 0) -> np.ndarray:
    """With noise, which makes a file as slow to code as a real one."""
    with Image.open(SAMPLE) as sample:
        pixels = np.asarray(sample.resize((width, height)))
    return pixels + np.random.default_rng(seed).integers(8, size=pixels.shape, dtype=np.uint8)


def photos(folder: Path, count: int, width: int, height: int, suffix: str) -> Path:
    folder.mkdir(parents=True)
    for seed in range(count):
        Image.fromarray(photo(width, height, seed)).save(folder / f"{seed}.{suffix}", quality=95)
    return folder


def enhance_call(width: int, height: int, precision: str) -> float:
    call = functools.partial(pixie_fast.enhance, photo(width, height), precision=precision)
    return min(seconds(call) for _ in range(3))


def enhance_files(scratch: Path, count: int, width: int, height: int, suffix: str) -> float:
    return command("enhance", photos(scratch / "in", count, width, height, suffix), "-o", scratch / "out")


def pairs(scratch: Path) -> Path:
    for side in ("low", "high"):
        photos(scratch / "data" / side, 8, 600, 400, "png")
    return scratch / "data"


def training_step(scratch: Path) -> float:
    """The difference between two runs leaves out the start."""
    common = ["train", pairs(scratch), "--encoder", DINOV2, "--holdout=0"]
    short, long = (command(*common, f"--steps={steps}", "-o", scratch / str(steps)) for steps in (1, 4))
    return (long - short) / 3


def first_call(scratch: Path, direction: str) -> float:
    """Compiles the model's kernels for an H100 in bf16, with an empty cache. It needs Triton, and no GPU."""
    from bench import cases, compiler, counts, traffic
    from pixie_fast.tuning import parity

    with torch.device("meta"):
        case = cases.CASES["model"](*counts.SIZE)
    launches = getattr(traffic.trace(case, parity.MODES["bf16"], fast=True), direction)
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(scratch)):
        return seconds(lambda: [compiler.build(launch, "sm_90") for launch in launches if launch.kernel is not None])


ROWS: dict[str, Callable[[Path], float]] = {
    "--help": lambda _: min(command("--help") for _ in range(3)),
    "import torch": lambda _: python("-c", "import torch"),
    "import PixIE": lambda _: python("-c", "from pixie_fast import PixIE"),
    "enhance(), 97 x 131": lambda _: enhance_call(97, 131, "auto"),
    "enhance(), 600 x 400": lambda _: enhance_call(600, 400, "auto"),
    "enhance(), 1280 x 720": lambda _: enhance_call(1280, 720, "auto"),
    "enhance(), 1280 x 720, bf16": lambda _: enhance_call(1280, 720, "bf16"),
    "enhance, one PNG of 600 x 400": lambda scratch: enhance_files(scratch, 1, 600, 400, "png"),
    "enhance, 16 PNGs of 600 x 400": lambda scratch: enhance_files(scratch, 16, 600, 400, "png"),
    "enhance, one JPEG of 3000 x 4000": lambda scratch: enhance_files(scratch, 1, 3000, 4000, "jpg"),
    "evaluate, 8 pairs of 600 x 400": lambda scratch: command("evaluate", pairs(scratch)),
    "train, a step of the default recipe": training_step,
    "compiling the forward kernels": lambda scratch: first_call(scratch, "forward"),
    "compiling the backward kernels": lambda scratch: first_call(scratch, "backward"),
}


def main(only: Annotated[str, typer.Argument(help="Only the rows whose name has this text.")] = "") -> None:
    for name, row in ROWS.items():
        if only in name:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"{name:40}{row(Path(scratch)):8.2f} s", flush=True)


if __name__ == "__main__":
    typer.run(main)
