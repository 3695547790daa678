"""Finds pairs of dark pictures and their targets, in data sets as people download them."""

import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from tqdm import tqdm

from . import files, formats, images, video
from .pixels import Pixels
from .splits import Split, split_named, split_of

Item = TypeVar("Item")
Summary = TypeVar("Summary")

SIDES = [("low", "high"), ("low", "normal"), ("input", "target")]
SIDE_NAMES = {name for pair in SIDES for name in pair}
SHOWN_PROBLEMS, NOTED_PATHS = 20, 5


class Pair(NamedTuple):
    name: str
    low: Path
    target: Path

    def read(self) -> tuple[Pixels, Pixels]:
        low, target = images.read(self.low), images.read(self.target)
        if low.shape != target.shape:
            raise ValueError(f"{self.low} is {size(low)}, but its target {self.target} is {size(target)}")
        return low, target


def size(pixels: Pixels) -> str:
    return f"{pixels.shape[1]} x {pixels.shape[0]}"


def refuse(problems: Sequence[str]) -> None:
    if problems:
        more = [f"and {len(problems) - SHOWN_PROBLEMS} more"] * (len(problems) > SHOWN_PROBLEMS)
        raise ValueError("\n".join([*problems[:SHOWN_PROBLEMS], *more]))


def note(what: str, paths: Iterable[Path]) -> None:
    if (names := list(dict.fromkeys(map(str, paths)))) and os.environ.get("RANK", "0") == "0":
        more = f" and {len(names) - NOTED_PATHS} more" * (len(names) > NOTED_PATHS)
        print(f"Note: {what}: {', '.join(names[:NOTED_PATHS])}{more}", file=sys.stderr)


def choose(splits: dict[Path, Split | None], split: Split, data: Path) -> list[Path]:
    """The pictures that serve as `split`. No picture serves as two, unless `data` names no split at all."""
    present = set(splits.values())
    if present <= {None}:
        return list(splits)
    if present == {"train", None}:
        known, other = (next(path.parent for path in splits if splits[path] == x) for x in ("train", None))
        raise ValueError(
            f"{known} is for training, but {other} is in no split and may be for testing. "
            "Move it into a folder named train or test, or name only the folder to use"
        )
    wanted = present & {"train", None} if split == "train" else present & {split} or present & {"validation"}
    if not wanted:
        first = next(iter(splits)).parent
        folder = first.parent if first.name.casefold() in SIDE_NAMES else f"{first}, and any targets with --targets"
        raise ValueError(f"{data} has no {split} split. To use another, name its folder: {folder}")
    note("in another split, and left out", [path.parent for path in splits if splits[path] not in wanted])
    return [path for path in splits if splits[path] in wanted]


def name_of(relative: Path) -> str:
    """What both sides of a pair share: `Nikon/low/low007.PNG` is `nikon/007`."""
    *folders, stem = (unicodedata.normalize("NFC", part).casefold() for part in relative.with_suffix("").parts)
    stem = re.sub(r"^(low|normal|high)[-_]?(?=\d)", "", stem)
    return "/".join([*(folder for folder in folders if folder not in SIDE_NAMES), stem])


def named(paths: Sequence[Path], root: Path) -> dict[str, Path]:
    """Their names from `root`, or from below the folder of a split that holds them all."""
    names = [name_of(path.relative_to(root)).split("/") for path in paths]
    while names and all(len(x) > 1 and x[0] == names[0][0] for x in names) and split_named(names[0][0]):
        names = [x[1:] for x in names]
    found = defaultdict(list)
    for name, path in zip(names, paths, strict=True):
        found["/".join(name)].append(path)
    refuse([f"{same[0]} and {same[1]} have the same name" for same in found.values() if len(same) > 1])
    return {name: same[0] for name, same in found.items()}


def pictures(folder: Path) -> list[Path]:
    """Those that `enhance` would take or refuse, by extension or content. Of an original and its export, the export."""
    found = images.list_images(folder)
    listed, stems, passed_over = set(found), {path.with_suffix("") for path in found}, list[Path]()
    for path in files.walk(folder):
        suffix = path.suffix.lower()
        if path in listed:
            continue
        if suffix in formats.BY_SUFFIX or suffix in formats.UNREADABLE or formats.format_of(path):
            (passed_over if path.with_suffix("") in stems else found).append(path)
        elif suffix in video.SUFFIXES:
            passed_over.append(path)
    note("clips, or originals of other pictures, and left out", passed_over)
    return found


def check_whole(*paths: Path) -> None:
    """Refuses what `enhance` does by its header."""
    note("only the first frame is used", [path for path in paths if images.open_(path, whole=True)[1].frames > 1])


def splits_in(side: Path, data: Path, wanted: Split) -> dict[Path, Split | None]:
    """Each picture in `side`, which is `data` or a folder below it, and its split."""
    if not side.is_dir():
        raise FileNotFoundError(f"{side} is not a folder")
    above, found = side.relative_to(data).parts, pictures(side)
    if not found and split_of(above, ()) in (wanted, None):
        raise ValueError(f"{side} holds no images")
    return {path: split_of(above, path.parent.relative_to(side).parts) for path in found}


def by_name(folder: Path, split: Split) -> dict[str, Path]:
    return named(choose(splits_in(folder, folder, split), split, folder), folder)


def match(lows: dict[str, Path], targets: dict[str, Path], low: str = "input") -> list[Pair]:
    refuse(
        [f"{path} has no target" for name, path in lows.items() if name not in targets]
        + [f"{path} has no {low}" for name, path in targets.items() if name not in lows]
    )
    return [Pair(name, lows[name], targets[name]) for name in sorted(lows)]


def side_folders(folder: Path, above: Collection[Path] = (), strict: bool = True) -> Iterator[tuple[Path, Path]]:
    """Once there are pairs, a lone side further down is taken for a method's outputs. A link may lead back up."""
    above = {*above, folder.resolve()}
    below = [path for path in files.subfolders(folder) if path.resolve() not in above]
    sides = [path for path in below if path.name.casefold() in SIDE_NAMES]
    found = [(a, b) for a in sides for b in sides if (a.name.casefold(), b.name.casefold()) in SIDES]
    if len(found) > 1:
        raise ValueError(f"{folder} has {', '.join(x.name for x in sides)}: name two of them, as DARK --targets LIT")
    if sides and strict and not found:
        raise ValueError(f"{sides[0]} has no folder beside it for the other side of its pairs")
    note("not a side of any pair, and left out", [x for x in sides if not any(x in pair for pair in found)])
    yield from found
    for path in below:
        if path not in sides:
            yield from side_folders(path, above, strict and not found)


def find(data: Path, split: Split, targets: Path | None = None) -> list[Pair]:
    """The pairs of one split under `data`, if it has pairs. With `targets`, `data` holds the dark pictures."""
    if targets is not None:
        return match(by_name(data, split), by_name(targets, split))
    if not data.is_dir():
        raise FileNotFoundError(f"{data} is not a folder")
    folders = list(side_folders(data))
    sides = [[splits_in(side, data, split) for side in both] for both in folders]
    chosen = set(choose({path: x for both in sides for side in both for path, x in side.items()}, split, data))
    used = [low.parent for (low, _), both in zip(folders, sides, strict=True) if any(chosen & x.keys() for x in both)]
    root = Path(os.path.commonpath(used or [data]))
    lows, lit = (named([path for both in sides for path in both[side] if path in chosen], root) for side in (0, 1))
    return match(lows, lit)


def survey(items: Sequence[Item], summarise: Callable[[Item], Summary]) -> list[Summary]:
    """Goes through every pair or picture, and names all those that cannot be used."""

    def attempt(item: Item) -> Summary | ValueError:
        try:
            return summarise(item)
        except ValueError as error:
            return error

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(tqdm(pool.map(attempt, items), "checking", len(items), leave=False, disable=None))
    refuse([str(result) for result in results if isinstance(result, ValueError)])
    return [result for result in results if not isinstance(result, ValueError)]
