"""Threads read ahead of the model, and write behind it."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from ..data import images
from ..data.photo import Photo
from ..model.stream import LARGE
from . import memory, writer
from .engine import Engine, padded_pixels
from .options import Options
from .plan import Job
from .steady import steadied
from .tally import Tally
from .threads import ahead

MOST_THREADS = 12


class Work(NamedTuple):
    job: Job
    photo: Photo
    lit: np.ndarray | None = None


def batch_pixels(device: torch.device) -> int:
    """On an accelerator, enough work to hide the time that Python takes to launch it, short of tiling."""
    return 0 if device.type == "cpu" else LARGE


def batches(items: Iterable[Work], most_pixels: int) -> Iterator[list[Work]]:
    """Runs of photos with one shape and dtype. An animation goes alone."""
    batch: list[Work] = []
    for work in items:
        frames = work.photo.frames
        if batch and (frames.shape, frames.dtype) != (batch[0].photo.frames.shape, batch[0].photo.frames.dtype):
            yield batch
            batch = []
        batch.append(work)
        if len(frames) > 1 or (len(batch) + 1) * padded_pixels(*frames.shape[1:3]) > most_pixels:
            yield batch
            batch = []
    if batch:
        yield batch


@dataclass
class Pipeline:
    engine: Engine
    options: Options
    tally: Tally

    def run(self, jobs: list[Job], show: bool) -> None:
        device, before = self.engine.device, len(self.tally)
        threads = 1 if device.type == "cpu" else min(MOST_THREADS, os.cpu_count() or 1)
        with (
            tqdm(total=len(jobs), unit="photo", disable=None if show else True) as bar,
            ThreadPoolExecutor(2 * threads) as pool,
            ThreadPoolExecutor(2) as feeders,  # on a GPU, one copies its batch while the other runs the model
        ):

            def write(work: Work) -> None:
                self.write(work)
                with bar.get_lock():
                    bar.update(len(self.tally) - before - bar.n)

            loaded = filter(None, ahead(pool, self.read, jobs, threads))
            runs = batches(loaded, batch_pixels(device))
            done = ahead(feeders, self.enhance, runs, 1) if device.type == "cuda" else map(self.enhance, runs)
            results = itertools.chain.from_iterable(done)
            for _ in ahead(pool, write, results, threads):
                pass

    def read(self, job: Job) -> Work | None:
        with self.tally.attempt(job):
            job.missing(self.options.overwrite)  # another run may have been here since
            photo = images.load(job.source, whole=True, room=memory.available())
            if self.options.strip_gps:
                photo = replace(photo, metadata=photo.metadata.without_position())
            writer.check(job, photo)
            return Work(job, photo)
        return None

    def enhance(self, batch: list[Work]) -> list[Work]:
        """If a batch fails, each of its photos gets a try of its own."""
        alone, first = len(batch) == 1, batch[0]
        with self.tally.attempt(first.job) if alone else suppress(MemoryError, FloatingPointError):
            if len(first.photo.frames) > 1:
                return [first._replace(lit=steadied(self.engine, first.photo.frames))]
            low = torch.from_numpy(np.concatenate([work.photo.frames for work in batch]))
            lit = self.engine(low.movedim(-1, 1)).movedim(1, -1).contiguous().numpy()
            return [work._replace(lit=pixels[None]) for work, pixels in zip(batch, lit, strict=True)]
        return [] if alone else [result for work in batch for result in self.enhance([work])]

    def write(self, work: Work) -> None:
        job, photo, lit = work
        assert lit is not None
        with self.tally.attempt(job):
            for path in job.missing(self.options.overwrite):
                frames = lit if path == job.output else np.concatenate([photo.frames, lit], axis=2)
                writer.save(path, replace(photo, frames=frames), job.format, self.options.overwrite)
            self.tally.finish(job, writer.left_out(photo, job.format))
