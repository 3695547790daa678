"""The pairs of runs that began before 0.5.0, which knew fewer splits and formats. A run's data must not change."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..data import files, pairs
from ..data.pairs import Pair

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
IS_TRAINING = {"our485": True, "train": True, "training data": True, "eval15": False, "test": False, "eval": False}


def side_folders(folder: Path) -> Iterator[tuple[Path, Path]]:
    below = {path.name.casefold(): path for path in files.subfolders(folder)}
    if sides := [(below[low], below[target]) for low, target in pairs.SIDES if low in below and target in below]:
        yield sides[0]
    else:
        for path in below.values():
            yield from side_folders(path)


def find(data: Path, targets: Path | None) -> list[Pair]:
    def is_training(folder: Path) -> bool:
        names = (part.casefold() for part in reversed(folder.relative_to(data).parts))
        return next((IS_TRAINING[name] for name in names if name in IS_TRAINING), True)

    def by_name(folder: Path, root: Path) -> dict[str, Path]:
        return {pairs.name_of(x.relative_to(root)): x for x in files.walk(folder) if x.suffix.lower() in SUFFIXES}

    if targets is not None:
        return pairs.match(by_name(data, data), by_name(targets, targets))
    chosen = [sides for sides in side_folders(data) if is_training(sides[0])]
    root = Path(os.path.commonpath([low.parent for low, _ in chosen] or [data]))
    return [pair for low, target in chosen for pair in pairs.match(by_name(low, root), by_name(target, root))]
