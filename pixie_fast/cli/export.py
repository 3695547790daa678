"""`pixie-fast export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .options import LocalEncoder, Weights, naming_the_encoder_option


def export(
    output: Annotated[Path, Option("--output", "-o", help="The file to write, such as pixie.onnx.")],
    weights: Weights = None,
    encoder: LocalEncoder = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write the model and its encoder as one ONNX file, for any batch and size, and check it against the model."""
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise ValueError(f"{output} must be a file whose name ends in .onnx")
    if output.exists() and not overwrite:
        raise FileExistsError(f"{output} exists: pass --overwrite to replace it")
    import torch

    from ..model.export import write
    from ..model.pixie import for_photos

    with naming_the_encoder_option():
        model = for_photos(weights, torch.device("cpu"), encoder)
    print("Exporting, which takes a few minutes", flush=True)
    print(f"Wrote {output}. In ONNX Runtime it is within {write(model, output):.2g} grey levels of the model")
