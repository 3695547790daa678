"""A process for the measurements, so that one that is killed for memory, or compiles past the deadline, is a row."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any


class Worker:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline  # on the clock of `time.monotonic`
        self.pool: ProcessPoolExecutor | None = None

    def run(self, function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        """What `function` returns, or else a `status` that says what happened."""
        if (left := self.deadline - time.monotonic()) <= 0:
            return {"status": "out of time"}
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(function, *arguments).result(left)
        except TimeoutError:
            status = "out of time"
        except BrokenProcessPool:
            status = "killed: probably out of memory"
        except Exception as error:  # a device may be unusable after an error, so the process goes too
            status = f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        for process in multiprocessing.active_children():
            process.kill()
        self.close()
        return {"status": status}

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown()
        self.pool = None
