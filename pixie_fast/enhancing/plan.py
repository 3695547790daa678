"""Which file becomes which. A plan that could lose a file is refused before anything is written."""

import tempfile
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..data import files, formats, images, video

MEDIA = {*formats.BY_SUFFIX, *video.SUFFIXES, *formats.UNREADABLE}  # in a folder, other files are passed over
WRITTEN = {suffix: name for suffix, name in formats.BY_SUFFIX.items() if formats.FORMATS[name].holds} | video.CONTAINERS


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path
    format: str  # the output's
    compare: bool = False
    note: str = ""  # why that is not the source's, if the user did not choose it

    @property
    def outputs(self) -> list[Path]:
        return [self.output, *[self.output.with_stem(f"{self.output.stem}-compare")] * self.compare]

    @property
    def is_clip(self) -> bool:
        return self.format in video.CONTAINERS.values()

    def missing(self, overwrite: bool) -> list[Path]:
        """The outputs to write. If there are none, it raises `AlreadyWritten`."""
        if not (paths := [path for path in self.outputs if overwrite or not path.is_file()]):
            raise files.AlreadyWritten
        return paths

    def check(self) -> None:
        """Refuses a source by its header."""
        if self.is_clip:
            from ..data.video.reader import Clip

            Clip(self.source)
        else:
            images.open_(self.source, whole=True)


def is_media(path: Path) -> bool:
    with suppress(OSError):
        return path.suffix.lower() in MEDIA or formats.format_of(path) is not None
    return False


def default_job(source: Path, output: Path) -> Job:
    """In the source's format if that can be written, and otherwise in one that keeps its depth and alpha."""
    own, container, suffix = None, None, source.suffix.lower()
    with suppress(OSError):  # `check` will name it
        own, container = formats.format_of(source), video.container_of(source)
    if container or (own is None and suffix in video.SUFFIXES):
        if suffix in video.CONTAINERS:
            return Job(source, output, video.CONTAINERS[suffix])
        format, what = "matroska", f"the container of {suffix or 'this clip'}"  # which holds any sound
    elif own == "raw":
        format, what = "tiff", "camera raw"
    elif own in ("heic", "avif"):
        deep = alpha = False
        with suppress(ValueError):
            deep, alpha = (header := images.open_(source)[1]).deep, header.alpha
        if own == "avif" and not deep:
            return Job(source, output, own)
        format, what = "png" if deep or alpha else "jpeg", formats.FORMATS[own].title + " of over 8 bits" * deep
    else:
        return Job(source, output, own or "png")
    if WRITTEN.get(suffix) != format:
        output = output.with_suffix(next(x for x in WRITTEN if WRITTEN[x] == format))
    title = formats.FORMATS[format].title if format in formats.FORMATS else output.suffix[1:].upper()
    return Job(source, output, format, note=f"{what} cannot be written, so the output is {title}")


def named_job(source: Path, output: Path) -> Job:
    """In the format of the output's extension, unless that is the source's own."""
    job = default_job(source, output.with_suffix(source.suffix))
    if job.output == output:
        return job
    named = Job(source, output, WRITTEN.get(output.suffix.lower(), ""))
    if not named.format or named.is_clip != job.is_clip:
        choices = "an MP4, MOV or MKV" if job.is_clip else f"a {formats.titles(written=True)}"
        raise ValueError(f"{output} cannot be written: name {choices} file")
    return named


def plan(inputs: Sequence[Path], output: Path, compare: bool) -> list[Job]:
    for path in inputs:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    if output.suffix.lower() in MEDIA and not output.is_dir():
        if len(inputs) > 1 or inputs[0].is_dir():
            raise ValueError(f"{output} names one file: for a folder or several inputs, name a folder")
        jobs, folder = [named_job(inputs[0], output)], output.parent
    else:
        pairs = [pair for path in inputs for pair in spread(path, output, alone=len(inputs) == 1)]
        unique = {(source.resolve(), target): (source, target) for source, target in pairs}
        jobs, folder = apart([default_job(*pair) for pair in unique.values()]), output
    if not jobs:
        raise FileNotFoundError(f"There are no pictures or clips in {', '.join(map(str, inputs))}")
    jobs = [replace(job, compare=compare) for job in jobs]
    check_safe(jobs, *name_rules(folder))
    return jobs


def spread(path: Path, output: Path, alone: bool) -> list[tuple[Path, Path]]:
    """One input's files. Among several inputs, a folder keeps its own name."""
    if not path.is_dir():
        is_junk = files.is_hidden(path.name) and not (formats.format_of(path) or video.container_of(path))
        return [] if is_junk else [(path, output / path.name)]
    below = output if alone else output / (path.name if path.name not in ("", "..") else path.resolve().name)
    found = files.walk(path, without=[output.resolve()])
    return [(source, below / source.relative_to(path)) for source in found if is_media(source)]


def apart(jobs: list[Job]) -> list[Job]:
    """Beside `a.jpg`, the output of `a.heic` is `a.heic.jpg`."""
    uses = Counter(str(job.output).casefold() for job in jobs)
    return [
        replace(job, output=job.output.with_name(job.source.name + job.output.suffix))
        if uses[str(job.output).casefold()] > 1 and job.output.name != job.source.name
        else job
        for job in jobs
    ]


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
