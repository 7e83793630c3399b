"""The commands and their options. Each imports torch only when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated

import typer

from anyangle_cli._errors import CommandError, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def anyangle() -> None:
    """Make the vision model you already have rotation-proof."""


@app.command()
def demo(
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="[IMAGE]...", help="By default, photos that scikit-image ships.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Where to save the picture, as a PNG file.")] = Path("anyangle-demo.png"),
) -> None:
    """Compare pretrained resnet18 and resnet18_fme at each quarter turn, then train a small network on digits."""
    from anyangle_cli._demo import run_demo

    try:
        run_demo(images or [], out)
    except CommandError as error:
        typer.echo(f"anyangle: {printable(error)}", err=True)
        raise typer.Exit(1) from None
