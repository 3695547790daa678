"""Which file becomes which. A plan that could lose a file is refused before anything is written."""

import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data import files, images

# In a folder, these are named as unsupported; other files are no pictures, and are passed over. Most camera raw
# files are TIFFs by their content, with a small preview where the picture would be.
RAW = {".arw", ".cr2", ".cr3", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
OTHERS = {".avif", ".exr", ".gif", ".hdr", ".heic", ".heif", ".hif", ".jp2", ".jxl", ".pgm", ".ppm", ".psd", ".tga"}
PICTURES = {*images.FORMATS, *RAW, *OTHERS}


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path
    comparison: Path | None

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.output, self.comparison) if path is not None]

    def check(self) -> None:
        """Refuses a source by its name or header."""
        if self.source.suffix.lower() in RAW:
            raise ValueError(f"{self.source} cannot be read: camera raw files are not supported")
        images.check_single(self.source)

    def format(self) -> str:
        """The source's own, unless the output was given another extension."""
        own = images.format_of(self.source) if self.output.suffix == self.source.suffix else None
        return own or images.FORMATS[self.output.suffix.lower()]


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES or images.format_of(path) is not None


def plan(inputs: Sequence[Path], output: Path, compare: bool) -> list[Job]:
    for path in inputs:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    if output.suffix.lower() in PICTURES and not output.is_dir():
        if len(inputs) > 1 or inputs[0].is_dir():
            raise ValueError(f"{output} names one file: for a folder or several inputs, name a folder")
        if output.suffix.lower() not in images.FORMATS:
            raise ValueError(f"{output} cannot be written: name a {images.FORMAT_NAMES} file")
        pairs, folder = [(inputs[0], output)], output.parent
    else:
        pairs, folder = [pair for path in inputs for pair in spread(path, output, alone=len(inputs) == 1)], output
    if not pairs:
        raise FileNotFoundError(f"There are no pictures in {', '.join(map(str, inputs))}")
    unique = {(source.resolve(), target): (source, target) for source, target in pairs}
    jobs = [
        Job(source, target, target.with_stem(f"{target.stem}-compare") if compare else None)
        for source, target in unique.values()
    ]
    check_safe(jobs, *name_rules(folder))
    return jobs


def spread(path: Path, output: Path, alone: bool) -> list[tuple[Path, Path]]:
    """One input's files. Among several inputs, a folder keeps its own name."""
    if not path.is_dir():
        return [] if files.is_hidden(path.name) and images.format_of(path) is None else [(path, output / path.name)]
    below = output if alone else output / (path.name if path.name not in ("", "..") else path.resolve().name)
    found = files.walk(path, without=[output.resolve()])
    return [(source, below / source.relative_to(path)) for source in found if is_picture(source)]


def name_rules(folder: Path) -> tuple[bool, bool]:
    """Whether the disk that will hold `folder` ignores letter case, and how accents are encoded."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        with tempfile.NamedTemporaryFile(dir=existing, prefix=".saving-\u00e9") as file:
            name = Path(file.name).name
            return (existing / name.upper()).exists(), (existing / unicodedata.normalize("NFD", name)).exists()
    except OSError as error:
        raise OSError(f"Nothing can be written in {existing}: {error.strerror}") from error


def check_safe(jobs: Sequence[Job], any_case: bool, any_accents: bool) -> None:
    def place(path: Path) -> str:
        name = unicodedata.normalize("NFD", str(path.resolve())) if any_accents else str(path.resolve())
        return name.casefold() if any_case else name

    sources, taken = {place(job.source): job.source for job in jobs}, dict[str, Path]()
    for job in jobs:
        for path in job.outputs:
            if (name := place(path)) in sources:
                raise FileExistsError(f"The output {path} would replace the input {sources[name]}: name another output")
            if name in taken:
                raise FileExistsError(f"{taken[name]} and {job.source} would both be written to {path}")
            taken[name] = job.source
