"""The `pixie-fast` command. Each subcommand imports what it needs when it runs."""

import sys
import warnings
from typing import Annotated

import typer

from ..enhancing import failures
from . import enhance, evaluate, export, train, tune

app = typer.Typer(
    help="PixIE, a low-light image enhancer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (enhance.enhance, train.train, evaluate.evaluate, export.export, tune.tune):
    app.command()(command)


def show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pixie-fast {version('pixie-fast')}")
        raise typer.Exit


@app.callback()
def common(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="pixie-fast")
    except Exception as error:
        if (message := failures.explained(error)) is None:
            raise
        sys.exit(f"Error: {message}")
