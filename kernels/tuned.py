"""The launch settings that `pixie-fast tune` stored for a GPU: those that differ from configs.py.

A file belongs to one model of GPU, and to the versions of torch, Triton and the kernels. Each environment has its own.
"""

import functools
import json
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from ..core import cache
from .configs import MOVES, THIRDS, WIDTHS, Key, Settings

Table = dict[Key, Settings]


def path(device: torch.device) -> Path:
    return cache.path("tuned", {"device": cache.describe(device, "kernels")["device"], "environment": sys.prefix})


def dumps(table: Table, device: torch.device) -> str:
    entries = [{**key._asdict(), "settings": settings} for key, settings in table.items()]
    return json.dumps({"for": cache.describe(device, "kernels"), "entries": entries}, indent=1) + "\n"


def loads(text: bytes, device: torch.device) -> Table:
    """Only settings that the search could have chosen: any other could make a kernel wrong."""
    content, table = json.loads(text), {}
    if changed := [name for name, now in cache.describe(device, "kernels").items() if content["for"][name] != now]:
        raise ValueError(f"it was tuned for another {' and '.join(changed).replace('source', 'pixie_fast')}")
    for entry in content["entries"]:
        key, settings = Key(entry["kernel"], entry["dtype"], entry["width"]), entry["settings"]
        known = {item for move in MOVES[key.kernel] for item in move.items()}
        if key.width not in WIDTHS + THIRDS or not all(x in known and type(x[1]) is int for x in settings.items()):
            raise ValueError(f"it has unknown settings for {key}")
        table[key] = settings
    return table


@functools.cache
def of(device: torch.device) -> Table:
    """The live table, read once. A file that is stale or damaged is set aside."""
    if device.type == "meta" or not (file := path(device)).exists():
        return {}
    try:
        return loads(file.read_bytes(), device)
    except json.JSONDecodeError:
        cause = "it is damaged"
    except (OSError, ValueError) as error:
        cause = str(error)
    except (LookupError, TypeError, AttributeError):
        cause = "it is damaged"
    with suppress(OSError):  # another process was first, or the folder is read-only
        file.replace(file.with_suffix(".old"))
    warnings.warn(f"{file} is set aside, as {cause}. Run `pixie-fast tune` again.", stacklevel=1)
    return {}
