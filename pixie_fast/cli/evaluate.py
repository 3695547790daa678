"""`pixie-fast evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Device, LocalEncoder, Targets, Weights, naming_the_encoder_option


def evaluate(
    data: Annotated[Path, Argument(help="A data set, whose test split is used, or a folder of pictures.")],
    weights: Weights = None,
    outputs: Annotated[Path | None, Option(help="Score these pictures, from any method, and run no model.")] = None,
    targets: Targets = None,
    lpips: Annotated[bool, Option(help="LPIPS needs VGG's weights from the Hugging Face Hub.")] = True,
    json: Annotated[Path | None, Option(help="Also write the scores to this new file.")] = None,
    encoder: LocalEncoder = None,
    device: Device = None,
) -> None:
    """Score each image: PSNR, SSIM and LPIPS, plain and GT-mean; or with no targets, NIQE and CLIP-IQA."""
    import rich

    from ..core import devices
    from ..data import files
    from ..evaluation import report, run

    if json is not None and json.exists():
        raise FileExistsError(f"{json} exists: name a new file")
    with naming_the_encoder_option():
        scores = run.evaluate(data, targets, run.Method(weights, encoder, outputs), lpips, devices.choose(device))
    rich.print(report.table(scores))
    if json is not None:
        try:
            with files.staged(json) as path:
                path.write_text(report.as_json(scores))
        except OSError as error:
            raise OSError(f"{json} cannot be written: {error.strerror or error}") from error
