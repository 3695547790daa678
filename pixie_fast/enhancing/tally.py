"""What became of each file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

from .plan import Job


@dataclass
class Tally:
    kept: int = 0
    done: list[Job] = field(default_factory=list)  # lists, to which threads can add
    failed: list[Job] = field(default_factory=list)

    @contextmanager
    def attempt(self, job: Job) -> Iterator[None]:
        """One file's failure is named, and does not stop the others."""
        try:
            yield
        except (OSError, ValueError, MemoryError, FloatingPointError) as error:
            self.failed.append(job)
            message = str(error) if str(error).startswith(str(job.source)) else f"{job.source}: {error}"
            tqdm.write(f"Error: {message.encode(errors='backslashreplace').decode()}", sys.stderr)

    def __str__(self) -> str:
        kept = f", kept {self.kept} that already had an output (--overwrite replaces it)"
        return (
            f"Enhanced {len(self.done)}{kept * bool(self.kept)}{f', failed on {len(self.failed)}' * bool(self.failed)}"
        )
