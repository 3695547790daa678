"""Replays a model's work on a size that repeats as a CUDA graph. Launching it from Python takes longer than running it.

A graph reads the weights where they lie, and folds them anew, so it follows any change of their values. Any other
change of the model discards it.
"""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..core.graphs import capture
from ..core.private import fingerprint
from ..model import PixIE

Work = Callable[[Tensor], tuple[Tensor, Tensor]]  # from images to their result, and whether that is finite

MOST_GRAPHS = 8
MEMORY_SHARE = 0.25  # of the device, for all of its graphs
MOST_SIZES = 1024  # that are remembered
KNOWN = ("torch.nn.modules.", "timm.", "pixie_fast.")  # other layers may depend on state that a graph cannot see

_locks: dict[torch.device, threading.Lock] = {}
_clock = count()


@dataclass
class Graph:
    replay: Callable[[], None]
    images: Tensor
    results: tuple[Tensor, Tensor]
    bytes: int
    used: int = field(default_factory=lambda: next(_clock))

    def start(self, images: Tensor) -> None:
        self.used = next(_clock)
        self.images.copy_(images)
        self.replay()


@dataclass
class Graphs:
    """Those of one model, for as long as it stays in `state`."""

    state: list[Any] | None = None
    held: list[Any] = field(default_factory=list)  # all that `state` names, so that no id or address is reused
    graphs: dict[Hashable, Graph] = field(default_factory=dict)
    seen: Counter[Hashable] = field(default_factory=Counter)
    failed: bool = False

    def follow(self, model: PixIE) -> bool:
        """Whether the model is unchanged. If it is not, this starts again."""
        roots: list[nn.Module] = [model] if model.encoder is None else [model, getattr(model.encoder, "vit", model)]
        if (state := fingerprint(roots, KNOWN)) == self.state:
            return True
        if self.graphs:
            torch.cuda.current_stream().synchronize()  # a replay may still be reading them
        self.held, self.graphs = [], {}
        self.state = state and fingerprint(roots, KNOWN, self.held)
        return False


_models: weakref.WeakKeyDictionary[PixIE, Graphs] = weakref.WeakKeyDictionary()


def run(model: PixIE, work: Work, images: Tensor, key: Hashable, size: int) -> Tensor | None:
    """The result of `work` on the GPU of `images`, complete and the caller's own; or None if it is not finite.

    `key` is all else that `work` depends on, or None to call it directly. `size` is the memory that it needs.
    """
    with _locks.setdefault(images.device, threading.Lock()), torch.cuda.device(images.device):
        own, key = (
            _models.setdefault(model, Graphs()),
            key and (key, images.shape, images.stride(), images.dtype, images.device),
        )
        if (graph := own.graphs.get(key)) is not None:
            graph.start(images)
            if own.follow(model):  # while the GPU works
                result = graph.results[0].clone()
                return result if graph.results[1] else None
            del graph
        try:
            result, finite = work(images)
        except torch.OutOfMemoryError:
            if not make_room(images.device, 0, 0):
                raise
            finite = None
        if finite is None:  # outside the handler, whose traceback holds the failed call's tensors
            result, finite = work(images)
        if not finite:
            return None
        if key is not None and is_due(own, key) and not own.failed:
            own.follow(model)
            if own.state is not None:
                record(own, key, work, images, result, size)
        return result


def is_due(own: Graphs, key: Hashable) -> bool:
    """At a size's 2nd, 4th, 8th ... direct call, so that sizes which evict each other are seldom captured."""
    if len(own.seen) >= MOST_SIZES:
        own.seen.clear()
    own.seen[key] += 1
    return own.seen[key] > 1 and own.seen[key].bit_count() == 1


def make_room(device: torch.device, most_bytes: float, most_graphs: int) -> bool:
    """Discards the graphs used longest ago, until the rest are within the limits. Returns whether any went."""
    entries = [(graph, own, key) for own in list(_models.values()) for key, graph in own.graphs.items()]
    entries = sorted((x for x in entries if x[0].images.device == device), key=lambda x: -x[0].used)
    before = len(entries)
    while len(entries) > most_graphs or sum(graph.bytes for graph, _, _ in entries) > most_bytes:
        _, own, key = entries.pop()
        del own.graphs[key]
    return len(entries) < before


def record(own: Graphs, key: Hashable, work: Work, images: Tensor, direct: Tensor, size: int) -> None:
    """Keeps a graph of `work` if it fits, and if its first replay gives the `direct` result."""
    if (room := MEMORY_SHARE * torch.cuda.get_device_properties(images.device).total_memory - size) < 0:
        return
    make_room(images.device, room, MOST_GRAPHS - 1)
    torch.cuda.empty_cache()  # a graph has a pool of its own, and nothing can be freed while it is captured
    with torch.inference_mode(False), torch.no_grad():
        fixed = torch.zeros_like(images)
        try:
            replay, results = capture(lambda: work(fixed))
        except RuntimeError as error:
            fault = None if isinstance(error, torch.OutOfMemoryError) else str(error).partition("\n")[0]
        else:
            (graph := Graph(replay, fixed, results, size)).start(images)
            level = 1 / 255 if images.is_floating_point() else torch.iinfo(images.dtype).max // 255
            if results[1] and (results[0].float() - direct.float()).abs().max() <= level:
                own.graphs[key] = graph
                return
            fault = "its replay differs from a direct call"
    if fault is not None:
        own.failed = True
        warnings.warn(f"enhance goes on without CUDA graphs, which is slower on small images: {fault}", stacklevel=1)
