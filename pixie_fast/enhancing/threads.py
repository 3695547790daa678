"""Work that runs beside the model, a bounded way ahead of it or behind it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], lead: int) -> Iterator[Result]:
    """`pool.map`, with at most `lead` results waiting in memory."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > lead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def prefetched(thread: Executor, items: Iterator[Item], lead: int) -> Iterator[Item]:
    """`items`, which the one `thread` draws ahead of their use."""
    drawn = ahead(thread, lambda _: list(itertools.islice(items, 1)), itertools.count(), lead)
    return itertools.chain.from_iterable(itertools.takewhile(bool, drawn))
