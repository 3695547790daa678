"""The options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Option

Targets = Annotated[Path | None, Option(help="A folder of targets. DATA is then the folder of dark pictures.")]
Weights = Annotated[str | None, Option(help="A checkpoint's folder or Hub id.", show_default="the bundled weights")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda or mps.", show_default="the accelerator, if any")]
