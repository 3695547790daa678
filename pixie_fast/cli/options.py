"""The options that several commands have."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

Targets = Annotated[Path | None, Option(help="A folder of targets. DATA is then the folder of dark pictures.")]
Weights = Annotated[str | None, Option(help="A checkpoint's folder or Hub id.", show_default="the bundled weights")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda or mps.", show_default="the accelerator, if any")]
LocalEncoder = Annotated[str | None, Option(help="With no network: local-dir:FOLDER, with the encoder's weights.")]


@contextmanager
def naming_the_encoder_option() -> Iterator[None]:
    """The library's own error speaks of Python's arguments."""
    from ..reference import EncoderUnavailableError

    try:
        yield
    except EncoderUnavailableError as error:
        cause = str(error.__cause__).strip().partition("\n")[0]
        raise OSError(
            "The encoder could not be downloaded or read. Check the network, or pass --encoder local-dir:FOLDER "
            f"with its model.safetensors in FOLDER. Cause: {cause}"
        ) from error
