"""Enhances files. torch is imported only once there is work for it."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from .options import Options
from .plan import Job
from .tally import Tally

if TYPE_CHECKING:
    from .engine import Engine


def enhance_files(jobs: list[Job], options: Options, start: Callable[[], "Engine"]) -> Tally:
    """This process's share of `jobs`: the photos, and then the clips. `start` loads the model."""
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    tally, photos, clips = Tally(), list[Job](), list[Job]()
    for job in jobs[rank::size]:
        with tally.attempt(job):
            job.missing(options.overwrite)
            job.check()
            (clips if job.is_clip else photos).append(job)
    if photos or clips:
        engine = start()
    if photos:
        from .pipeline import Pipeline

        Pipeline(engine, options, tally).run(photos, show=rank == 0)
    for job in clips:
        from . import footage

        with tally.attempt(job):
            tally.finish(job, footage.enhance(engine, job, options, show=rank == 0))
    if size > 1:
        wait_for_all()
    return tally


def wait_for_all() -> None:
    """torchrun stops every process as soon as one exits with an error."""
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(days=7))
    dist.barrier()
    dist.destroy_process_group()
