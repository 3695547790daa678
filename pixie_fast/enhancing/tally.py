"""What became of each file."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

from ..data.files import AlreadyWritten
from . import failures
from .plan import Job


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


@dataclass
class Tally:
    done: list[Job] = field(default_factory=list)  # lists, to which threads can add
    kept: list[Job] = field(default_factory=list)
    failed: list[Job] = field(default_factory=list)
    noted: dict[str, list[Job]] = field(default_factory=dict)

    @contextmanager
    def attempt(self, job: Job) -> Iterator[None]:
        """One file's failure is named, and does not stop the others."""
        try:
            yield
        except AlreadyWritten:
            self.kept.append(job)
        except Exception as error:
            if (message := failures.explained(error)) is None:
                raise
            self.failed.append(job)
            named = message if message.startswith(str(job.source)) else f"{job.source}: {message}"
            tqdm.write(printable(f"Error: {named}"), sys.stderr)

    def finish(self, job: Job, left_out: Iterable[str]) -> None:
        self.done.append(job)
        for note in filter(None, [job.note, *(f"the output lacks {what}" for what in dict.fromkeys(left_out))]):
            self.noted.setdefault(note, []).append(job)

    def notes(self) -> Iterator[str]:
        """One line for each way in which outputs differ from their inputs."""
        for note, (first, *others) in self.noted.items():
            yield printable(f"Note: {first.source}{f' and {len(others)} more' * bool(others)}: {note}")

    def __len__(self) -> int:
        return len(self.done) + len(self.kept) + len(self.failed)

    def __str__(self) -> str:
        kept = f", kept {len(self.kept)} that already had an output (--overwrite replaces it)"
        return (
            f"Enhanced {len(self.done)}{kept * bool(self.kept)}{f', failed on {len(self.failed)}' * bool(self.failed)}"
        )
