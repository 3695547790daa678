"""Enhances a clip in constant memory. One thread decodes ahead of the model, and another encodes behind it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..data import files
from ..data.metadata import xmp
from ..data.video.reader import WHITE, Clip, Frame
from ..data.video.writer import Writer, created
from .engine import Engine
from .options import Options
from .plan import Job
from .steady import Steady
from .threads import ahead, prefetched
from .writer import writing

LEAD = 3  # frames


@contextmanager
def output(path: Path, format: str, packet: bytes, overwrite: bool) -> Iterator[Any]:
    """The open container. It gets its name once it is complete. Errors of its user pass through as they are."""
    with ExitStack() as stack:
        with writing(path):
            out = stack.enter_context(created(stack.enter_context(files.staged(path, overwrite)), format, packet))
        yield out
        with writing(path):
            stack.close()


def enhance(engine: Engine, job: Job, options: Options, show: bool) -> list[str]:
    """Returns what was left out."""
    clip, writers = Clip(job.source), dict[Path, Writer]()
    steady = Steady(replace(engine, coarse=True), WHITE, clip.turns)
    packet = xmp.without_position(clip.xmp) if options.strip_gps else clip.xmp

    def beside(low: NDArray, lit: NDArray) -> NDArray:
        return np.rot90(np.hstack([np.rot90(x, clip.turns) for x in (low, lit)]), -clip.turns)

    def write(result: tuple[list[Any], Frame | None, Any]) -> None:
        packets, frame, lit = result
        for path, writer in writers.items():
            with writing(path):
                writer.copy(packets)
                writer.encode(frame and frame._replace(pixels=lit if path == job.output else beside(frame.pixels, lit)))

    with clip.opened() as (file, stream), ExitStack() as stack:
        for path in job.missing(options.overwrite):
            across, down = (1, 1) if path == job.output else (1, 2) if clip.turns % 2 else (2, 1)
            out = stack.enter_context(output(path, job.format, packet, options.overwrite))
            with writing(path):
                size = across * clip.first.width, down * clip.first.height
                writers[path] = Writer(out, clip, file, stream, size, options.strip_gps)
        decoder, encoder = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        read = prefetched(decoder, clip.contents(file, stream), LEAD)
        results = ((packets, frame, frame and steady(frame.pixels)) for packets, frame in read)
        written = ahead(encoder, write, results, LEAD)
        for _ in tqdm(written, job.source.name, clip.count, leave=False, unit="frame", disable=None if show else True):
            pass
    return writers[path].left_out
