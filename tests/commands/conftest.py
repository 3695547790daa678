import sys

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("OpenImageIO")

from pixie_fast import cli


def picture(seed, size=(40, 48)):
    """A smooth scene in 8 bits."""
    coarse = np.random.default_rng(seed).integers(40, 256, (5, 6, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC))


def write(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_pairs(folder, seeds, sides=("low", "high"), names=("{}.png", "{}.png")):
    for seed in seeds:
        write(folder / sides[0] / names[0].format(seed), picture(seed) // 5)
        write(folder / sides[1] / names[1].format(seed), picture(seed))
    return folder


@pytest.fixture
def lol(tmp_path):
    write_pairs(tmp_path / "lol/our485", range(6))
    write_pairs(tmp_path / "lol/eval15", range(6, 8))
    return tmp_path / "lol"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `pixie-fast` in this process. Returns what it printed, or with `fails` its message."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)  # which training turns off
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["pixie-fast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert bool(stop.value.code) == fails, stop.value.code
        printed = capsys.readouterr().out
        return stop.value.code if fails else printed

    return run
