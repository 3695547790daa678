"""Finds pairs of dark pictures and their targets, in data sets as people download them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from tqdm import tqdm

from . import files, images
from .pixels import Pixels

Split = Literal["train", "test"]
Summary = TypeVar("Summary")

SIDES = [("low", "high"), ("low", "normal"), ("input", "target")]
SPLITS: dict[str, Split] = {
    **dict.fromkeys(["our485", "train", "training data"], "train"),
    **dict.fromkeys(["eval15", "test", "eval"], "test"),
}
SIDE_NAMES = {name for pair in SIDES for name in pair}
SHOWN_PROBLEMS = 20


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


def name_of(relative: Path) -> str:
    """What both sides of a pair share: `Nikon/low/low007.PNG` is `nikon/007`."""
    *folders, stem = (unicodedata.normalize("NFC", part).casefold() for part in relative.with_suffix("").parts)
    stem = re.sub(r"^(low|normal|high)[-_]?(?=\d)", "", stem)
    return "/".join([*(folder for folder in folders if folder not in SIDE_NAMES), stem])


def by_name(folder: Path, root: Path | None = None) -> dict[str, Path]:
    """The folder's images, named from `root`."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    found = defaultdict(list)
    for path in images.list_images(folder):
        found[name_of(path.relative_to(root or folder))].append(path)
    if not found:
        raise ValueError(f"{folder} holds no images")
    refuse([f"{paths[0]} and {paths[1]} have the same name" for paths in found.values() if len(paths) > 1])
    return {name: paths[0] for name, paths in found.items()}


def match(lows: dict[str, Path], targets: dict[str, Path], low: str = "input") -> list[Pair]:
    refuse(
        [f"{path} has no target" for name, path in lows.items() if name not in targets]
        + [f"{path} has no {low}" for name, path in targets.items() if name not in lows]
    )
    return [Pair(name, lows[name], targets[name]) for name in sorted(lows)]


def side_folders(folder: Path) -> Iterator[tuple[Path, Path]]:
    below = {path.name.casefold(): path for path in files.subfolders(folder)}
    for low, target in SIDES:
        if low in below and target in below:
            yield below[low], below[target]
            return
    for name in SIDE_NAMES & below.keys():
        raise ValueError(f"{below[name]} has no folder beside it for the other side of its pairs")
    for path in below.values():
        yield from side_folders(path)


def find(data: Path, split: Split, targets: Path | None = None) -> list[Pair]:
    """The pairs of one split under `data`, if it has pairs. With `targets`, `data` holds the dark pictures."""
    if targets is not None:
        return match(by_name(data), by_name(targets))
    if not data.is_dir():
        raise FileNotFoundError(f"{data} is not a folder")

    def split_of(folder: Path) -> Split:
        names = (part.casefold() for part in reversed(folder.relative_to(data).parts))
        return next((SPLITS[name] for name in names if name in SPLITS), split)

    everything = list(side_folders(data))
    chosen = [sides for sides in everything if split_of(sides[0]) == split]
    if everything and not chosen:
        raise ValueError(f"{data} has no {split} split. To use another, name its folder: {everything[0][0].parent}")
    root = Path(os.path.commonpath([low.parent for low, _ in chosen] or [data]))
    return [pair for low, target in chosen for pair in match(by_name(low, root), by_name(target, root))]


def survey(pairs: Sequence[Pair], summarise: Callable[[Pair, Pixels, Pixels], Summary]) -> list[Summary]:
    """Reads every pair, and names all those that cannot be used."""

    def attempt(pair: Pair) -> Summary | ValueError:
        try:
            return summarise(pair, *pair.read())
        except ValueError as error:
            return error

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(tqdm(pool.map(attempt, pairs), "checking", len(pairs), leave=False, disable=None))
    refuse([str(result) for result in results if isinstance(result, ValueError)])
    return [result for result in results if not isinstance(result, ValueError)]
