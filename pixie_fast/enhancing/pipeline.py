"""Threads read ahead of the model, and write behind it."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from ..data import images
from ..data.images import Photo
from ..model.stream import LARGE
from . import writer
from .engine import Engine, check_values, padded_pixels
from .plan import Job
from .tally import Tally

MOST_THREADS = 12
Item = TypeVar("Item")
Result = TypeVar("Result")


class Work(NamedTuple):
    job: Job
    photo: Photo
    lit: np.ndarray | None = None


def batch_pixels(device: torch.device) -> int:
    """On an accelerator, enough work to hide the time that Python takes to launch it, short of tiling."""
    return 0 if device.type == "cpu" else LARGE


def ahead(pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], lead: int) -> Iterator[Result]:
    """`pool.map`, with at most `lead` results waiting in memory."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > lead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def batches(items: Iterable[Work], most_pixels: int) -> Iterator[list[Work]]:
    """Runs of photos with one shape and dtype."""
    batch: list[Work] = []
    for work in items:
        pixels = work.photo.pixels
        if batch and (pixels.shape, pixels.dtype) != (batch[0].photo.pixels.shape, batch[0].photo.pixels.dtype):
            yield batch
            batch = []
        batch.append(work)
        if (len(batch) + 1) * padded_pixels(*pixels.shape[:2]) > most_pixels:
            yield batch
            batch = []
    if batch:
        yield batch


@dataclass
class Pipeline:
    engine: Engine
    overwrite: bool
    tally: Tally

    def run(self, jobs: list[Job], show: bool) -> None:
        device, failed = self.engine.device, len(self.tally.failed)
        threads = 1 if device.type == "cpu" else min(MOST_THREADS, os.cpu_count() or 1)
        with (
            tqdm(total=len(jobs), unit="photo", disable=None if show else True) as bar,
            ThreadPoolExecutor(2 * threads) as pool,
            ThreadPoolExecutor(2) as feeders,  # on a GPU, one copies its batch while the other runs the model
        ):

            def write(work: Work) -> None:
                self.write(work)
                with bar.get_lock():
                    bar.update(len(self.tally.done) + len(self.tally.failed) - failed - bar.n)

            loaded = filter(None, ahead(pool, self.read, jobs, threads))
            runs = batches(loaded, batch_pixels(device))
            done = ahead(feeders, self.enhance, runs, 1) if device.type == "cuda" else map(self.enhance, runs)
            results = itertools.chain.from_iterable(done)
            for _ in ahead(pool, write, results, threads):
                pass

    def read(self, job: Job) -> Work | None:
        with self.tally.attempt(job):
            check_values(torch.from_numpy((photo := images.load(job.source)).pixels))
            return Work(job, photo)
        return None

    def enhance(self, batch: list[Work]) -> list[Work]:
        """If a batch fails, each of its photos gets a try of its own."""
        alone = len(batch) == 1
        with self.tally.attempt(batch[0].job) if alone else suppress(MemoryError, FloatingPointError):
            low = torch.from_numpy(np.stack([work.photo.pixels for work in batch]))
            lit = self.engine(low.movedim(-1, 1)).movedim(1, -1).contiguous().numpy()
            return [work._replace(lit=pixels) for work, pixels in zip(batch, lit, strict=True)]
        return [] if alone else [result for work in batch for result in self.enhance([work])]

    def write(self, work: Work) -> None:
        job, photo, lit = work
        assert lit is not None
        with self.tally.attempt(job):
            for path in job.outputs:
                if self.overwrite or not path.is_file():
                    pixels = lit if path == job.output else np.hstack([photo.pixels, lit])
                    writer.save(path, replace(photo, pixels=pixels), job.format())
            self.tally.done.append(job)
