import struct
import sys

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("imagecodecs")

import pixie_fast
from pixie_fast import cli
from pixie_fast.data import formats, images
from pixie_fast.enhancing import writer

TORCHRUN = [
    "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1", "-m", "pixie_fast",
]  # fmt: skip


def picture(seed, size=(40, 48)):
    """A smooth scene in 8 bits."""
    coarse = np.random.default_rng(seed).integers(40, 256, (5, 6, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC))


def write(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def copied(path, suffix=None):
    """Through the reader and the writer."""
    copy = path.with_name(f"copy{suffix or path.suffix}")
    writer.save(copy, images.load(path), formats.BY_SUFFIX[copy.suffix])
    return copy


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def ink_profile():
    """An ICC profile for CMYK in which only black ink prints."""
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    corners = bytes([255, 128, 128, 0, 128, 128]) * 8
    table = (
        b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + bytes(range(256)) * 4 + corners + bytes(range(256)) * 3
    )
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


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


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A small checkpoint that needs no encoder."""
    torch.manual_seed(0)
    pixie_fast.PixIE(width=8, dppb=False, denoise=False).save_pretrained(folder := tmp_path_factory.mktemp("weights"))
    return folder


@pytest.fixture
def random_vgg(monkeypatch):
    """LPIPS is built without its download, on these weights."""
    from torchvision.models import vgg

    weights = vgg.make_layers(vgg.cfgs["D"]).state_dict(prefix="features.")
    for x in weights.values():
        x.normal_(0, (2 / x[0].numel()) ** 0.5 if x.ndim > 1 else 0.1)
    monkeypatch.setattr("pixie_fast.evaluation.perceptual.backbone_weights", lambda: weights)
    return weights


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
        printed = capsys.readouterr()
        return printed.out if not fails else printed.err if stop.value.code == 1 else stop.value.code

    return run


@pytest.fixture
def enhance(command, weights, tmp_path, monkeypatch):
    """The command, in `tmp_path`, on the small checkpoint. With --strength=0 it shows what files alone do."""
    monkeypatch.chdir(tmp_path)
    common = ["enhance", "--weights", weights, "--precision=fp32", "--device=cpu"]
    return lambda *arguments, **options: command(*common, *arguments, **options)
