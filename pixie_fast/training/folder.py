"""A run's folder. Every file in it appears whole or not at all, and nothing in it is unpickled."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ..data.files import is_hidden, staged
from ..model import checkpoint
from ..model.checkpoint import WEIGHTS, read_json, write_json
from .recipe import Recipe, flag
from .state import State

FORMAT_VERSION = 5
SETTINGS, STATE = "run.json", "state.safetensors"
UNVALIDATED, FIRST_PSNR = "unvalidated", "first_psnr"  # in the state's metadata


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Neither a full disk's error nor any of safetensors' names the file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"{path} cannot be written: {cause}. Once it can, the same command resumes the run") from error


@contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Holds `folder` for the run with these settings. It must be new, empty, or that same run's."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / SETTINGS).exists() and any(not is_hidden(path.name) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty and is not a run: choose another folder")
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise FileExistsError(f"Another process is training in {folder}") from error
    with lock:
        if stored := stored_settings(folder):
            check_same(folder, stored, settings)
        else:
            with writing(folder / SETTINGS), staged(folder / SETTINGS) as path:
                write_json(path, FORMAT_VERSION, settings)
        yield


def stored_settings(folder: Path) -> dict[str, Any]:
    """Those with which the run began, if there is one. Before format 5, every run had the paper's defaults."""
    if not (folder / SETTINGS).exists():
        return {}
    return asdict(Recipe()) | {"recipe": "paper", "defaults": {}} | read_json(folder / SETTINGS, FORMAT_VERSION)


def check_same(folder: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    stored = {"encoder_revision": settings["encoder_revision"]} | stored  # which formats before 5 lack
    differences = [
        "other data" if name == "data" else f"{flag(name)} {stored.get(name)}, not {value}"
        for name, value in settings.items()
        if stored.get(name) != value and name not in ("recipe", "defaults")
    ]
    if differences:
        raise FileExistsError(f"{folder} holds another run, with {'; '.join(differences)}. Choose another folder")


def publish(path: Path, state: State) -> None:
    with writing(path):
        state.published.save_pretrained(path)


def return_to_best(folder: Path, state: State) -> None:
    state.published.load_state_dict(checkpoint.load(folder / "best", None).state)


def save(folder: Path, state: State) -> None:
    if not state.is_finite():
        raise FloatingPointError(f"Training diverged before step {state.step}. The last checkpoint is unchanged")
    with writing(folder / STATE), staged(folder / STATE) as path:  # first, since `restore` makes `last` from it
        tensors = {name: x.contiguous() for name, x in state.tensors().items()}
        notes = {UNVALIDATED: state.owes_validation, FIRST_PSNR: state.first_psnr}
        save_file(tensors, path, {name: json.dumps(x) for name, x in notes.items() if x} or None)
    publish(folder / "last", state)


def restore(folder: Path, state: State) -> None:
    """Also writes `last` again, which may be gone, damaged or behind."""
    if not (path := folder / STATE).exists():
        if (folder / "last" / WEIGHTS).exists():
            raise FileNotFoundError(
                f"{path} is gone, so the run cannot resume. To go on from its weights, choose another folder "
                f"and give --init {folder / 'last'}"
            )
        return
    try:
        stored, live = load_file(path), state.tensors()
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if {name: x.shape for name, x in stored.items()} != {name: x.shape for name, x in live.items()}:
        raise ValueError(f"{path} does not belong to the run in {folder / SETTINGS}")
    for name, x in live.items():
        x.copy_(stored[name])
    with safe_open(path, "pt") as file:
        notes = file.metadata() or {}
    state.owes_validation, state.first_psnr = UNVALIDATED in notes, float(notes.get(FIRST_PSNR, 0)) or None
    publish(folder / "last", state)
    if state.best_psnr > -math.inf and not (folder / "best" / WEIGHTS).exists():
        warnings.warn(
            f"{folder / 'best'} is gone. It is written again only if validation passes {state.best_psnr:.2f} dB",
            stacklevel=1,
        )
