"""`pixie-fast enhance`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from .options import Device, LocalEncoder, Weights, naming_the_encoder_option

if TYPE_CHECKING:
    from ..enhancing.engine import Engine

SAMPLE = Path(__file__).parents[1] / "sample.jpg"


def enhance(
    output: Annotated[Path, Option("--output", "-o", help="A folder; or for one input, a file.")],
    inputs: Annotated[list[Path] | None, Argument(metavar="INPUT", help="Photos, clips, or folders.")] = None,
    sample: Annotated[bool, Option("--sample", help="Enhance the bundled sample photo.")] = False,
    compare: Annotated[bool, Option("--compare", help="Also write NAME-compare, with before and after.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs, but never an input.")] = False,
    strength: Annotated[float, Option(help="From 0, which gives the input, to 1.")] = 1.0,
    strip_gps: Annotated[bool, Option("--strip-gps", help="Leave the position out of the metadata.")] = False,
    weights: Weights = None,
    encoder: LocalEncoder = None,
    device: Device = None,
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Option(help="Of the arithmetic.")] = "auto",
) -> None:
    """Brighten photos (JPEG, HEIC, PNG, TIFF, WebP, AVIF, GIF, BMP, camera raw) and clips (MP4, MOV, MKV)."""
    from ..enhancing import options, plan, run

    def start() -> "Engine":
        from ..core import devices
        from ..enhancing import engine
        from ..model.pixie import for_photos

        with naming_the_encoder_option():
            return engine.Engine(for_photos(weights, devices.choose(device), encoder), precision, strength)

    options.check_strength(strength)
    if not (inputs := (inputs or []) + [SAMPLE] * sample):
        raise ValueError("Name a photo, a clip or a folder, or try --sample")
    jobs = plan.plan(inputs, output, compare)
    if jobs[0].output == output and not overwrite and all(path.exists() for path in jobs[0].outputs):
        raise FileExistsError(f"{output} exists: pass --overwrite to replace it")
    tally = run.enhance_files(jobs, options.Options(overwrite, strip_gps), start)
    for note in tally.notes():
        print(note)
    print(f"{tally}. The output is {output}" if tally.done or tally.kept else tally)
    if tally.failed:
        raise typer.Exit(1)
