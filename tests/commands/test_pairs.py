"""Data sets as people download them."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from pixie_fast.data import formats, pairs
from pixie_fast.enhancing import plan

from .conftest import picture, write, write_pairs

SAME = ("{}.png", "{}.png")
LAYOUTS = {
    "LOL-v1": ("our485", "eval15", ("low", "high"), SAME),
    "LOL-v1 repacked": ("LOLv1/Train", "LOLv1/Test", ("input", "target"), SAME),
    "LOL-v2-Real": ("Real_captured/Train", "Real_captured/Test", ("Low", "Normal"), ("low{}.png", "normal{}.png")),
    "LOL-v2-Synthetic": ("Synthetic/Train", "Synthetic/Test", ("Low", "Normal"), ("{}.PNG", "{}.bmp")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path):
    train, test, sides, names = LAYOUTS[layout]
    write_pairs(tmp_path / train, [1, 2], sides, names)
    write_pairs(tmp_path / test, [3], sides, names)
    write_pairs(tmp_path / "__MACOSX" / train, [4], sides, names)
    for stray in (".DS_Store", "._1.png", "Thumbs.db"):
        (tmp_path / train / sides[0] / stray).write_bytes(b"x")
    assert [pair.name for pair in pairs.find(tmp_path, "train")] == ["1", "2"]
    low, target = (tmp_path / test / side / name.format(3) for side, name in zip(sides, names, strict=True))
    assert pairs.find(tmp_path, "test") == [("3", low, target)]


def test_lsrw_keeps_its_cameras_apart(tmp_path):
    for part in ("Training data/Huawei", "Training data/Nikon", "Eval/Huawei", "Eval/Nikon"):
        write_pairs(tmp_path / part, [1], names=("{}.jpg", "{}.jpg"))
    for split, folder in (("train", "Training data"), ("test", "Eval")):
        found = pairs.find(tmp_path, split)
        assert [pair.name for pair in found] == ["huawei/1", "nikon/1"]
        assert found[1].target == tmp_path / folder / "Nikon/high/1.jpg"


def test_any_two_folders(tmp_path):
    for side, form in (("dark", "NFD"), ("lit", "NFC")):  # macOS decomposes accents
        write(tmp_path / side / "trip" / unicodedata.normalize(form, "café.png"), picture(0))
    assert [pair.name for pair in pairs.find(tmp_path / "dark", "train", tmp_path / "lit")] == ["trip/café"]


def test_a_test_split_is_not_trained_on_by_accident(tmp_path):
    write_pairs(tmp_path / "eval15", [1])
    with pytest.raises(ValueError, match=r"no train split.*eval15$"):
        pairs.find(tmp_path, "train")
    assert len(pairs.find(tmp_path / "eval15", "train")) == 1


def lay_out(root, *folders):
    """A pair in each folder, named by its place in the list. `{}` stands for the side."""
    for number, folder in enumerate(folders):
        for side in ("low", "high"):
            write(root / folder.format(side) / f"{number}.png", picture(number))
    return root


def numbers(data, split, targets=None):
    return sorted(int(pair.low.stem) for pair in pairs.find(data, split, targets))


@pytest.mark.parametrize(
    "folders",
    [
        ("training/{}", "testing/{}"),
        ("{}/train", "{}/test"),
        ("{}/Nikon/Train", "{}/Nikon/Test/night"),
        ("{}", "test/{}"),
        ("{}", "{}/test"),
        ("train/{}", "val/{}"),
        ("train/{}", "test/{}", "validation/{}"),
        ("trainset/{}", "TestSet/{}", "{}/valid"),
        ("LOL_train/{}", "LOL-test100/{}"),
        ("Train_Real/{}", "Test_Real/{}"),
        ("train_test_split/trainval/{}", "train_test_split/held-out/{}"),
        ("test/LOL/our485/{}", "test/LOL/eval15/{}"),
        ("latest/{}/train station", "Evaluation data/{}/train"),
    ],
)
def test_splits_stay_apart(folders, tmp_path):
    lay_out(tmp_path, *folders)
    assert (numbers(tmp_path, "train"), numbers(tmp_path, "test")) == ([0], [1])


def test_splits_inside_any_two_folders(tmp_path, capsys):
    low, high = lay_out(tmp_path, "{}/train", "{}/test") / "low", tmp_path / "high"
    assert numbers(low, "train", high) == [0]
    assert f"left out: {low / 'test'}" in capsys.readouterr().err
    assert (
        pairs.find(low, "test", high)
        == pairs.find(tmp_path, "test")
        == [("1", low / "test/1.png", high / "test/1.png")]
    )
    assert list(pairs.by_name(low, "test")) == ["1"]


def test_other_names_are_no_splits(tmp_path):
    lay_out(tmp_path, "{}/contest", "{}/train_station", "{}/valley", "more/{}")
    for side in ("low", "high"):
        (tmp_path / "empty/eval" / side).mkdir(parents=True)
    assert numbers(tmp_path, "train") == [0, 1, 2, 3]
    shutil.rmtree(tmp_path / "empty")
    (tmp_path / "more/up").symlink_to(tmp_path)
    assert numbers(tmp_path, "train") == numbers(tmp_path, "test") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("folders", "split", "message"),
    [
        (["train/{}", "pruefung/{}"], "train", "pruefung/low is in no split"),
        (["{}/training"], "test", "no test split"),
        (["{}/val"], "train", "no train split"),
    ],
)
def test_a_split_is_never_guessed(folders, split, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        pairs.find(lay_out(tmp_path, *folders), split)


def test_targets_are_never_guessed(tmp_path):
    write(lay_out(tmp_path, "{}") / "normal/0.png", picture(1))
    with pytest.raises(ValueError, match="has high, low, normal: name two"):
        pairs.find(tmp_path, "train")


def test_two_files_for_one_name(lol):
    write(lol / "our485/low/1.jpg", picture(1))
    with pytest.raises(ValueError, match=r"1\.jpg and .*1\.png have the same name"):
        pairs.find(lol, "train")


def test_a_missing_side(lol):
    (lol / "our485/high").rename(lol / "our485/bright")
    with pytest.raises(ValueError, match="low has no folder beside it"):
        pairs.find(lol, "train")


def test_the_files_are_those_that_enhance_takes(tmp_path, capsys):
    names = ["a", "b.dat", "c.GIF", "d.jfif", *(f"e{x[1:]}{x}" for x in formats.UNREADABLE)]
    for name in names:
        write(tmp_path / name, picture(0), format="PNG") if name[0] != "e" else (tmp_path / name).write_bytes(b"x")
    (tmp_path / "notes.txt").write_text("x")
    taken = {source for source, _ in plan.spread(tmp_path, tmp_path / "out", alone=True)}
    assert set(pairs.by_name(tmp_path, "test").values()) == taken == {tmp_path / name for name in names}
    for name in ("d.mov", "d.nef", "d.psd"):
        (tmp_path / name).write_bytes(b"x")
    assert set(pairs.by_name(tmp_path, "test").values()) == taken
    assert f"left out: {tmp_path / 'd.mov'}, {tmp_path / 'd.nef'}, {tmp_path / 'd.psd'}" in capsys.readouterr().err


def test_every_command_refuses_the_same_files(tmp_path, command, enhance):
    page, data = Image.fromarray(picture(0)), write_pairs(tmp_path / "data", [0])
    for side in ("low", "high"):
        page.save(data / side / "pages.tif", save_all=True, append_images=[page])
        page.save(data / side / "other.ppm")
        write(data / side / "floats.tif", picture(0)[..., 0].astype(np.float32))
    for message in (
        command("train", data, "-o", tmp_path / "run", "--crop=32", fails=True),
        command("evaluate", data, fails=True),
        command("evaluate", data / "low", fails=True),
        enhance(data / "low", "-o", tmp_path / "out", fails=True),
    ):
        assert "pages.tif cannot be read: it has several pages" in message
        assert "other.ppm cannot be read" in message and "floats.tif cannot be read" in message


def test_an_animations_other_frames_are_mentioned(tmp_path, capsys):
    write(path := tmp_path / "a.png", picture(0), save_all=True, append_images=[Image.fromarray(picture(1))])
    pairs.check_whole(path)
    assert f"only the first frame is used: {path}" in capsys.readouterr().err
