"""`pixie-fast enhance`, on a small model with random weights."""

import os
import struct
import threading
import zlib
from importlib.metadata import version

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import pixie_fast
from pixie_fast.data import files, images
from pixie_fast.data.photo import Photo
from pixie_fast.enhancing import memory, pipeline, plan, writer

from ..support import python, run_python
from .conftest import TORCHRUN, listing, picture, write


@pytest.fixture
def expected(weights):
    """What the reference model makes of 8-bit RGB."""
    model = pixie_fast.reference.PixIE(**vars((fast := pixie_fast.PixIE.from_pretrained(weights)).config))
    model.load_state_dict(fast.state_dict())

    @torch.no_grad()
    def run(pixels):
        return 255 * model(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).clamp(0, 1).numpy()

    return run


def assert_shows(path, want, within=0.51):
    np.testing.assert_allclose(255 * images.read(path), want, atol=within)


def test_a_folder_keeps_its_subfolders_names_and_formats(enhance, expected, tmp_path):
    formats = {"a.png": "PNG", "A.PNG": "PNG", "été 1/b.Tif": "TIFF", "été 1/c/d.bmp": "BMP", "e.webp": "WEBP"}
    formats |= {"wrong.jpg": "PNG", "no extension": "PNG", "what?.png": "PNG", "n" * 251 + ".png": "PNG"}
    formats[os.fsdecode(b"caf\xe9.png")] = "PNG"
    for seed, (name, format) in enumerate(formats.items()):
        write(tmp_path / "in" / name, picture(seed), format=format, lossless=True)
    for name in (".DS_Store", "._a.png", "notes.txt", "Thumbs.db"):
        (tmp_path / "in" / name).write_bytes(b"\0\5\26\7")
    write(tmp_path / "in/.cache/a.png", picture(0))
    (tmp_path / "in/été 1/up").symlink_to("..")
    assert "Enhanced 10." in enhance("in", "-o", "out")
    assert listing(tmp_path / "out") == sorted(formats)
    for seed, (name, format) in enumerate(formats.items()):
        with Image.open(tmp_path / "out" / name) as saved:
            assert saved.format == format
            np.testing.assert_allclose(saved, expected(picture(seed)), atol=0.51)


def test_a_jpeg_on_its_side(enhance, expected, tmp_path):
    (exif := Image.Exif()).update({0x0112: 8, 0x010F: "Maker"})
    low = write(tmp_path / "a.JPG", np.rot90(picture(0), -1), exif=exif)
    enhance(low, "-o", "out")
    enhance(low, "-o", "b.png")
    assert_shows(tmp_path / "b.png", want := expected(images.load(low).pixels))
    with Image.open(tmp_path / "out/a.JPG") as saved:
        assert (saved.format, saved.size, dict(saved.getexif())[0x010F]) == ("JPEG", (48, 40), "Maker")
        assert np.abs(saved - want).mean() < 2


def test_16_bits_grey_and_alpha_are_kept(enhance, expected, tmp_path):
    alpha = np.arange(1, 40 * 48 + 1, dtype=np.uint16).reshape(40, 48)
    deep = np.dstack([picture(0).astype(np.uint16) * 257, alpha])
    writer.save(tmp_path / "in/deep.png", Photo(deep[None]), "png")
    write(tmp_path / "in/grey.png", picture(0)[..., 0])
    enhance("in", "-o", "out")
    deep, grey = (images.load(tmp_path / "out" / name).pixels for name in ("deep.png", "grey.png"))
    np.testing.assert_allclose(deep[..., :3] / 257, expected(picture(0)), atol=0.01)
    np.testing.assert_array_equal(deep[..., 3], alpha, strict=True)
    np.testing.assert_allclose(grey, expected(picture(0)[..., [0, 0, 0]]) @ [[0.299], [0.587], [0.114]], atol=0.51)
    assert "cannot hold transparency" in enhance("in/deep.png", "-o", "deep.jpg", fails=True)


@pytest.mark.parametrize("size", [(1, 1), (1, 70), (65, 2)])
def test_tiny_sizes(size, enhance, expected, tmp_path):
    enhance(write(tmp_path / "a.png", picture(0, size)), "-o", "b.png")
    assert_shows(tmp_path / "b.png", expected(picture(0, size)))


def test_compare(enhance, expected, tmp_path):
    enhance(write(tmp_path / "a.png", picture(0)), "-o", "out")
    before = (tmp_path / "out/a.png").stat().st_ino
    enhance("a.png", "-o", "out", "--compare")
    assert (tmp_path / "out/a.png").stat().st_ino == before
    assert_shows(tmp_path / "out/a-compare.png", np.hstack([picture(0), expected(picture(0))]))


def test_several_inputs(enhance, tmp_path):
    for name in ("x/a.png", "y/a.png", "b.png"):
        write(tmp_path / name, picture(0))
    (tmp_path / "._b.png").write_bytes(b"\0\5\26\7")
    enhance("x", "y", "b.png", "._b.png", tmp_path / "b.png", "--sample", "-o", "out")
    assert listing(tmp_path / "out") == ["b.png", "sample.jpg", "x/a.png", "y/a.png"]


def test_an_output_inside_the_input_is_not_enhanced_again(enhance, tmp_path):
    write(tmp_path / "in/a.png", picture(0))
    for _ in range(2):
        enhance("in", "-o", "in/out")
    assert listing(tmp_path / "in") == ["a.png", "out/a.png"]


def huge_header():
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 30000, 20000, 8, 2, 0, 0, 0), b"IDAT" + bytes(2_000_000))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks
    )


def test_bad_files_are_named_and_the_rest_are_done(enhance, tmp_path):
    whole = write(tmp_path / "in/good.jpg", picture(0, (200, 200))).read_bytes()
    for name, content in {"cut.jpg": whole[:-900], "empty.png": b"", "text.jpg": b"<html>", "a.heic": b"ftyp"}.items():
        (tmp_path / "in" / name).write_bytes(content)
    (tmp_path / "in/huge.png").write_bytes(huge_header())
    (tmp_path / "in/gone.png").symlink_to("nowhere")
    write(tmp_path / "in/a.nef", picture(0), format="tiff")
    write(tmp_path / "in/pages.tif", picture(0), save_all=True, append_images=[Image.fromarray(picture(1))])
    write(tmp_path / "in/hdr.tif", np.full((4, 4), 2, np.float32))
    (tmp_path / "in/a.psd").write_bytes(b"8BPS")
    causes = {
        "cut.jpg": "truncated", "empty.png": "empty", "text.jpg": "not a JPEG", "a.heic": "not a JPEG",
        "huge.png": "30000 x 20000 is past the limit of 250", "gone.png": "No such file", "a.nef": "camera raw",
        "pages.tif": "several pages", "hdr.tif": "must lie in [0, 1]", "a.psd": "not a JPEG",
    }  # fmt: skip
    lines = enhance("in", "-o", "out", fails=True).splitlines()
    assert len(lines) == len(causes)
    for name, cause in causes.items():
        assert any(f"in/{name}" in line and cause in line for line in lines), (name, lines)
    assert listing(tmp_path / "out") == ["good.jpg"]


def test_nothing_is_overwritten(enhance, expected, tmp_path):
    for name in ("in/a.png", "in/a-compare.png", "other/a.png", "out/a.png", "deep/a.png", "deep/deep/a.png"):
        write(tmp_path / name, picture(0))
    (tmp_path / "link").symlink_to("in")
    before = {name: (tmp_path / name).read_bytes() for name in listing(tmp_path)}
    for arguments, message in {
        ("in", "-o", "in", "--overwrite"): "would replace the input",
        ("in", "-o", "link", "--overwrite"): "would replace the input",
        ("deep", "-o", ".", "deep/a.png", "--overwrite"): "would replace the input",
        ("in/a.png", "-o", "in/../in/a.png", "--overwrite"): "would replace the input",
        ("in/a.png", "other/a.png", "-o", "new"): "in/a.png and other/a.png would both be written to new/a.png",
        ("in", "-o", "new", "--compare"): "would both be written to new/a-compare.png",
        ("in/a.png", "-o", "out/a.png"): "exists: pass --overwrite",
        ("in", "-o", "new.png"): "names one file",
        ("in/a.png", "-o", "new.heic"): "name a JPEG",
        ("in/a.png", "-o", "new.mp4"): "name a JPEG",
        ("in", "-o", "new", "--strength=1.5"): "between 0 and 1, got 1.5",
        ("in", "-o", "new", "--strength=nan"): "between 0 and 1, got nan",
        ("in", "-o", "in/a.png/new"): "Nothing can be written in in/a.png",
        ("in", "missing.png", "-o", "new"): "missing.png does not exist",
        ("-o", "new"): "Name a photo",
    }.items():
        assert message in enhance(*arguments, fails=True), arguments
    assert "Enhanced 0, kept 1" in enhance("other", "-o", "out")
    assert {name: (tmp_path / name).read_bytes() for name in listing(tmp_path)} == before
    enhance("other", "-o", "out", "--overwrite")
    assert_shows(tmp_path / "out/a.png", expected(picture(0)))


@pytest.mark.parametrize("names", [("a.png", "A.PNG"), ("\u00e9.png", "e\u0301.png")])
def test_names_that_a_disk_takes_for_one(names, enhance, tmp_path, monkeypatch):
    for name in names:
        write(tmp_path / "in" / name, picture(0))
    monkeypatch.setattr(plan, "name_rules", lambda folder: (True, True))
    assert "would both be written" in enhance("in", "-o", "out", fails=True)


def test_an_interrupted_folder_can_be_run_again(enhance, expected, tmp_path, monkeypatch):
    for seed in range(3):
        write(tmp_path / f"in/{seed}.png", picture(seed))
    calls, fsync = iter(range(3)), os.fsync

    def disk_fills(descriptor):
        if next(calls):
            raise OSError("No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_fills)
        assert enhance("in", "-o", "out", fails=True).count("No space left") == 2
    assert len(list((tmp_path / "out").iterdir())) == 1
    assert "Enhanced 2, kept 1" in enhance("in", "-o", "out")
    for seed in range(3):
        assert_shows(tmp_path / f"out/{seed}.png", expected(picture(seed)))


def test_a_photo_too_large_for_the_memory(enhance, tmp_path, monkeypatch):
    write(tmp_path / "in/large.png", np.zeros((2000, 3000, 3), np.uint8))
    write(tmp_path / "in/small.png", picture(0))
    free = psutil.virtual_memory()._replace(available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    message = enhance("in", "-o", "out", fails=True)
    assert "large.png: there is not enough memory on cpu: 3000 x 2000 pixels need about 1.2 GB" in message
    assert listing(tmp_path / "out") == ["small.png"]


@pytest.mark.parametrize(
    ("membership", "group"),
    [
        ("0::/pod/own", {"pod/own/memory.max": "max", "pod/memory.max": "1000", "pod/memory.current": "700"}),
        ("0::/", {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 7\ninactive_file 200\n"}),
        (
            "5:cpu:/x\n4:memory:/docker/x",
            {"memory/memory.limit_in_bytes": "400", "memory/memory.usage_in_bytes": "100"},
        ),
    ],
)
def test_a_containers_limit_is_seen(membership, group, tmp_path, monkeypatch):
    for name, text in (group | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    assert memory.available() == 300


@pytest.mark.parametrize("error", [RuntimeError("could not create a primitive"), MemoryError()])
@pytest.mark.parametrize(("owner", "step"), [(images, "load"), (pixie_fast.PixIE, "forward"), (writer, "save")])
def test_running_out_of_memory_fails_one_file(error, owner, step, enhance, tmp_path, monkeypatch):
    for name in "ab":
        write(tmp_path / f"in/{name}.png", picture(0))
    errors, original = [error], getattr(owner, step)

    def fails_once(*arguments, **options):
        for error in errors[:1]:
            errors.clear()
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, step, fails_once)
    assert ".png: there is not enough memory" in enhance("in", "-o", "out", fails=True)
    assert len(listing(tmp_path / "out")) == 1


@pytest.mark.parametrize("replace", [True, False])
def test_writers_of_one_path_take_turns(replace, tmp_path):
    path, outcomes = tmp_path / "a", []

    def second():
        try:
            with files.staged(path, replace) as staging:
                staging.write_text("second")
            outcomes.append("written")
        except files.AlreadyWritten:
            outcomes.append("kept")

    with files.staged(path) as staging:
        staging.write_text("first")
        (thread := threading.Thread(target=second)).start()
        thread.join(0.2)
        assert staging.read_text() == "first" and not outcomes
    thread.join()
    assert (path.read_text(), outcomes) == (("second", ["written"]) if replace else ("first", ["kept"]))
    assert os.listdir(tmp_path) == ["a"]


def test_what_a_killed_writer_left_is_cleared(tmp_path):
    script = """
import os, pathlib
from pixie_fast.data import files
with files.staged(pathlib.Path(os.environ["A"])):
    os._exit(0)
"""
    python("-c", script, A=str(tmp_path / "a"))
    assert os.listdir(tmp_path) and not (tmp_path / "a").exists()
    with files.staged(tmp_path / "a"):
        pass
    assert os.listdir(tmp_path) == ["a"]


def test_strength(enhance, expected, tmp_path):
    write(tmp_path / "a.png", low := picture(0))
    for strength in (0, 0.25):
        enhance("a.png", "-o", f"{strength}.png", "--strength", strength)
        assert_shows(tmp_path / f"{strength}.png", low + strength * (expected(low) - low))


def test_version(command):
    assert command("--version") == f"pixie-fast {version('pixie-fast')}\n"


@pytest.mark.parametrize("suffix", [".png", ".webp", ".gif", ".avif"])
def test_an_animation_keeps_its_frames_and_timing(suffix, enhance, expected, tmp_path):
    frames = [Image.fromarray(picture(seed) // 64 * 64) for seed in range(3)]
    options = {"duration": [40, 70, 1500], "loop": 2, "lossless": True, "quality": 100, "subsampling": "4:4:4"}
    frames[0].save(tmp_path / f"a{suffix}", save_all=True, append_images=frames[1:], **options)
    enhance(f"a{suffix}", "-o", "out", "--compare")
    for name, width in (("a", 48), ("a-compare", 96)):
        with Image.open(tmp_path / "out" / f"{name}{suffix}") as saved:
            assert (saved.n_frames, saved.width, saved.info.get("loop", 2)) == (3, width, 2)
            for index, frame in enumerate(frames):
                saved.seek(index)
                error = np.abs(np.asarray(saved.convert("RGB"))[:, -48:] - expected(np.asarray(frame)))
                assert error.mean() < (0.51 if suffix in (".png", ".webp") else 4)
                assert saved.info["duration"] == options["duration"][index]
    assert "JPEG cannot hold its 3 frames" in enhance(f"a{suffix}", "-o", "a.jpg", fails=True)


def test_holes_in_an_animation_stay_holes(enhance, tmp_path):
    frames = np.zeros((2, 8, 8, 4), np.uint8)
    frames[0, :4], frames[1, 4:] = (200, 0, 0, 255), (0, 0, 200, 255)
    writer.save(tmp_path / "a.png", Photo(frames, durations=(50, 50), plays=1), "png")
    for suffix in ("gif", "webp"):
        enhance("a.png", "-o", f"b.{suffix}")
        photo = images.load(tmp_path / f"b.{suffix}")
        np.testing.assert_array_equal(photo.frames[..., 3], frames[..., 3])
        assert (photo.durations, photo.plays) == ((50, 50), 1)


def test_a_format_that_cannot_hold_the_size_is_refused(enhance, tmp_path):
    write(tmp_path / "a.png", np.zeros((1, 16384), np.uint8))
    assert "WebP cannot hold a side of over 16383" in enhance("a.png", "-o", "a.webp", fails=True)


def test_runs_of_one_size_share_a_call_on_an_accelerator(enhance, expected, tmp_path, monkeypatch):
    sizes, batches, forward = [(40, 48)] * 4 + [(48, 40)] * 2 + [(40, 48)], [], pixie_fast.PixIE.forward
    for seed, size in enumerate(sizes):
        write(tmp_path / f"in/{seed}.png", picture(seed, size))

    def counted(model, image):
        batches.append(len(image))
        if len(image) == 2:
            raise torch.OutOfMemoryError
        return forward(model, image)

    monkeypatch.setattr(pipeline, "batch_pixels", lambda device: 3 * 64 * 64)
    monkeypatch.setattr(pixie_fast.PixIE, "forward", counted)
    enhance("in", "-o", "out")
    assert batches == [3, 1, 2, 1, 1, 1]
    for seed, size in enumerate(sizes):
        assert_shows(tmp_path / f"out/{seed}.png", expected(picture(seed, size)))


def test_a_checkpoint_that_cannot_enhance(enhance, tmp_path):
    pixie_fast.PixIE(width=8, encoder=None).save_pretrained(tmp_path / "blind")
    for weights, message in {"blind": "encoder=None", "missing": "not a folder", ".": "not a PixIE checkpoint"}.items():
        assert message in enhance("--sample", "-o", "out", "--weights", weights, fails=True)


@pytest.mark.slow
def test_no_network_for_the_encoder(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = run_python("-m", "pixie_fast", "enhance", "--sample", "-o", tmp_path / "out", **offline)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "--encoder local-dir:" in done.stderr


@pytest.mark.slow
def test_torchrun_shares_the_files_and_outlasts_a_bad_one(weights, tmp_path):
    """The first process has nothing but the bad file."""
    for name in ("b.png", "d.png"):
        write(tmp_path / "in" / name, picture(0))
    for name in ("a.png", "c.png"):
        (tmp_path / "in" / name).touch()
    done = run_python(*TORCHRUN, "enhance", tmp_path / "in", "-o", tmp_path / "out", "--weights", weights)
    assert done.returncode and "Enhanced 0, failed on 2" in done.stdout and "Enhanced 2." in done.stdout
    assert listing(tmp_path / "out") == ["b.png", "d.png"]


def test_help_and_mistakes_do_not_wait_for_torch(tmp_path):
    (tmp_path / "huge.png").write_bytes(huge_header())
    script = f"""
import contextlib, sys
from pixie_fast.cli import main
for sys.argv[1:] in (["--help"], ["enhance", "--help"], ["enhance", r"{tmp_path}", "-o", r"{tmp_path / "out"}"]):
    with contextlib.suppress(SystemExit):
        main()
print("torch" in sys.modules)
"""
    assert python("-c", script).endswith("failed on 1\nFalse\n")
