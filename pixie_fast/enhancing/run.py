"""Enhances files. torch is imported only once there is work for it."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from .plan import Job
from .tally import Tally

if TYPE_CHECKING:
    from .engine import Engine


def enhance_files(jobs: list[Job], overwrite: bool, start: Callable[[], "Engine"]) -> Tally:
    """This process's share of `jobs`. `start` loads the model."""
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    tally, todo = Tally(), []
    for job in jobs[rank::size]:
        with tally.attempt(job):
            if not overwrite and all(path.is_file() for path in job.outputs):
                tally.kept += 1
            else:
                job.check()
                todo.append(job)
    if todo:
        from .pipeline import Pipeline

        Pipeline(start(), overwrite, tally).run(todo, show=rank == 0)
    if size > 1:
        wait_for_all()
    return tally


def wait_for_all() -> None:
    """torchrun stops every process as soon as one exits with an error."""
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(days=7))
    dist.barrier()
    dist.destroy_process_group()
