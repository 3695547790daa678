"""Ctrl-C, a scheduler's SIGTERM and a closed terminal ask a run to stop, which it does once it has saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
ECHO_SECONDS = 1  # a launcher may pass on a signal that its children have had already


class Request:
    """`signal` is the first one's number, or 0. Another Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal, self.made_at = 0, 0.0

    def make(self, number: int, _: object = None) -> None:
        if not self.signal:
            self.signal, self.made_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.made_at > ECHO_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A signal that is ignored, as under `nohup`, stays so."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {x: signal.signal(x, self.make) for x in SIGNALS if is_main and signal.getsignal(x) != signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def ignore_signals(worker: int) -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def loading(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Its batches. Signals often reach a whole job, and a worker's death would end the run before it saves."""
    loader.worker_init_fn = ignore_signals
    batches: Any = iter(loader)
    try:
        yield batches
    finally:
        if loader.num_workers:  # or Python would wait for ever at its exit, for workers that ignore its SIGTERM
            batches._shutdown_workers()
