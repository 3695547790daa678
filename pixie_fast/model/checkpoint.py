"""Stored weights: a folder with `config.json` and `model.safetensors`. Nothing in it is ever unpickled."""

import errno
import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..data.files import staged
from ..reference import Config

FORMAT_VERSION = 2
CONFIG, WEIGHTS = "config.json", "model.safetensors"
BUNDLED = Path(__file__).parents[1] / "weights"
NATIVE_PIXELS = "native_pixels"  # in the weights' metadata


class Stored(NamedTuple):
    arguments: dict[str, Any]
    state: dict[str, Tensor]
    native_pixels: int | None


def save(folder: str | os.PathLike[str], config: Config, state: dict[str, Tensor], native_pixels: int | None) -> None:
    """Writes both files in full before either replaces an older one."""
    with staged(Path(folder, CONFIG)) as arguments, staged(Path(folder, WEIGHTS)) as weights:
        write_json(arguments, FORMAT_VERSION, asdict(config))
        notes = None if native_pixels is None else {NATIVE_PIXELS: str(native_pixels)}
        try:
            save_file({key: tensor.contiguous() for key, tensor in state.items()}, weights, notes)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error), str(Path(folder, WEIGHTS))) from error


def load(source: str | os.PathLike[str], revision: str | None) -> Stored:
    """From a folder; or else the word "bundled", or a Hub repository."""
    folder = Path(source).expanduser()
    if source == "bundled" and not (folder / CONFIG).exists():
        folder = BUNDLED
    if not folder.is_dir():
        folder = download(source, revision)
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise FileNotFoundError(f"{source} is not a PixIE checkpoint: it has no {file}")
    arguments = read_config(folder / CONFIG)
    try:
        with safe_open(folder / WEIGHTS, "pt") as opened:
            pixels = int((opened.metadata() or {}).get(NATIVE_PIXELS, 0))
        return Stored(arguments, load_file(folder / WEIGHTS), pixels if pixels > 0 else None)
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged: {error}") from error


def download(source: str | os.PathLike[str], revision: str | None) -> Path:
    if not isinstance(source, str) or source.count("/") != 1 or source[0] in "/.~" or Path(source).exists():
        raise FileNotFoundError(f"{source} is not a folder, nor a Hub id of the form 'owner/name'")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=[CONFIG, WEIGHTS]))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{source} is not a folder, and the Hub did not serve it: {error}") from error


def write_json(path: Path, version: int, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """The fields of a file with a `format_version` of at most `newest`, without that one."""
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and byte order marks
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} is not a PixIE configuration: it has no valid format_version")
    if version > newest:
        raise ValueError(f"{path} has format {version}, and this release reads up to {newest}: upgrade it")
    return content


def read_config(path: Path) -> dict[str, Any]:
    arguments = read_json(path, FORMAT_VERSION)
    arguments.setdefault("encoder_revision", None)  # which format 1 lacks
    if wrong := arguments.keys() ^ {field.name for field in fields(Config)}:
        raise ValueError(f"{path} has unknown or missing options: {', '.join(sorted(wrong))}")
    try:
        Config(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {path}, {error}") from error
    return arguments
