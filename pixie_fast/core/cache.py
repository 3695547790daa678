"""Where findings about a GPU are kept between runs, and what they hold for."""

import functools
import hashlib
import importlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def path(kind: str, subject: dict[str, Any]) -> Path:
    """The JSON file of this `kind` for `subject`."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("PIXIE_FAST_CACHE") or Path(caches, "pixie_fast"))
    return folder / f"{kind}-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]}.json"


@functools.cache
def source_hash(*layers: str) -> str:
    files = sorted(file for layer in layers for file in (Path(__file__).parents[1] / layer).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def describe(device: torch.device, *layers: str) -> dict[str, Any]:
    """The GPU and the versions. The source of `layers` stands for the package's, which a checkout does not change."""
    triton = None
    with suppress(ImportError):
        triton = importlib.import_module("triton").__version__
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return {"device": name, "torch": torch.__version__, "triton": triton, "source": source_hash(*layers)}
