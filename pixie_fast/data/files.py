"""Listing folders as people have them, and writing files whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")  # macOS's zip files, and Synology's thumbnails


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def walk(folder: Path, without: Collection[Path] = ()) -> list[Path]:
    """The files in `folder` and below it, apart from the resolved folders `without`. A link may lead back up."""
    without = {*without, folder.resolve()}
    own = sorted(path for path in folder.iterdir() if not is_hidden(path.name) and not path.is_dir())
    return own + [x for below in subfolders(folder) if below.resolve() not in without for x in walk(below, without)]


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A file to write, which then replaces `path`. The next try clears what a killed process left."""
    folder = path.with_name(f".saving-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (staging := folder / path.name).touch()
        mode = staging.stat().st_mode
        yield staging
        if staging.stat().st_mode != mode:  # safetensors makes it private to its owner
            staging.chmod(mode)
        with staging.open("rb+") as file:
            os.fsync(file.fileno())
        staging.replace(path)
    finally:
        shutil.rmtree(folder)
