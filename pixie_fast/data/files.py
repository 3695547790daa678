"""Listing folders as people have them, and writing files whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


class AlreadyWritten(Exception):
    """There is nothing left to write."""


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
def staged(path: Path, replace: bool = True) -> Iterator[Path]:
    """A file to write, which then becomes `path`. The next try clears what a killed process left.

    Writers of one path take turns. Without `replace`, one that finds it written raises `AlreadyWritten`.
    """
    folder = path.with_name(f".saving-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder.with_suffix(".lock")):
        try:
            if not replace and path.is_file():
                raise AlreadyWritten(path)
            folder.mkdir(exist_ok=True)
            (staging := folder / path.name).write_bytes(b"")
            mode = staging.stat().st_mode
            yield staging
            if staging.stat().st_mode != mode:  # safetensors makes it private to its owner
                staging.chmod(mode)
            with staging.open("rb+") as file:
                os.fsync(file.fileno())
            staging.replace(path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # on Windows it is open, and the lock removes it
                lock.unlink()
