"""The commands and their options. Each imports torch only when it runs, so that help is quick."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from anyangle_cli._errors import note, one_line
from anyangle_cli._training.settings import Precision, Settings, Transform

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_LARGEST_SIZE = 4096

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A timm name, or a saved folder.")]
Out = Annotated[Path, Option(metavar="FOLDER", help="Where to save the results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]
Size = Annotated[int | None, Option(min=1, max=_LARGEST_SIZE, help="The input's side. By default, the model's own.")]
Workers = Annotated[int, Option(min=0, help="Further processes that read images. They pay with a GPU.")]
Recipes = Annotated[
    list[str] | None, Option("--recipe", help="As in Python: FME, or 'FME(views=c8, reduce=mean)'. Repeat it for more.")
]
ModelOptions = Annotated[
    list[str] | None, Option("--model-option", metavar="KEY=VALUE", help="For timm.create_model. Repeat it for more.")
]
ClassMap = Annotated[
    Path | None, Option(metavar="FILE", help="The model's label for each class folder: JSON, or a folder on each line.")
]


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(message)
        warnings.filterwarnings("ignore", module="PIL")  # An image either reads, or gets an error of ours.
        try:
            yield
        except Exception as error:
            if (message := one_line(error)) is None:
                raise
            note(message)
            raise typer.Exit(1) from None


@app.callback()
def anyangle() -> None:
    """Make the vision model you already have rotation-proof."""


@app.command()
@_one_line_errors()
def audit(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="timm names, or saved folders.")],
    data: Annotated[Path, Option(metavar="FOLDER", help="Upright images, in class folders if they have labels.")],
    out: Out,
    angles: Annotated[int, Option(help="How many, evenly spaced. A multiple of 4.")] = 64,
    most: Annotated[int | None, Option(min=1, help="Use only this many images, spread over the classes.")] = None,
    labels: Annotated[bool, Option(help="Whether the folders inside --data are classes.")] = True,
    class_map: ClassMap = None,
    size: Size = None,
    batch_size: Annotated[int, Option(min=1)] = 16,
    workers: Workers = 0,
    overwrite: Overwrite = False,
) -> None:
    """Measure how much rotation hurts each model, write a report, and recommend what to do."""
    from anyangle_cli._audit.command import AuditCommand

    AuditCommand(models, data, out, angles, most, labels, class_map, size, batch_size, workers, overwrite).run()


@app.command()
@_one_line_errors()
def convert(
    model: Model,
    out: Out,
    recipes: Recipes = None,
    data: Annotated[Path | None, Option(metavar="FOLDER", help="Images to calibrate Route or FRPC on.")] = None,
    size: Size = None,
    model_options: ModelOptions = None,
    overwrite: Overwrite = False,
) -> None:
    """Apply recipes to a model, by default FME, and save it."""
    from anyangle_cli._convert import run_convert

    run_convert(model, out, recipes or [], data, size, model_options or [], overwrite)


@app.command()
@_one_line_errors()
def train(
    model: Model,
    data: Annotated[Path, Option(metavar="FOLDER", help="Images, in a folder for each class.")],
    out: Out,
    recipes: Recipes = None,
    val: Annotated[Path | None, Option(metavar="FOLDER", help="Images to validate on.")] = None,
    val_fraction: Annotated[float, Option(min=0, max=0.5, help="Without --val, hold out this much of --data.")] = 0.1,
    class_map: ClassMap = None,
    transform: Annotated[
        Transform, Option(help="A: a quarter turn. B: any angle. C: any angle, and a scale from 0.5 to 1.5.")
    ] = Settings.transform,
    randaugment: Annotated[int, Option(min=0, max=10, help="RandAugment's magnitude. 0 is off.")] = 0,
    flip: Annotated[bool, Option(help="Mirror half of the images. That changes the meaning of some labels.")] = False,
    epochs: Annotated[int, Option(min=1)] = Settings.epochs,
    batch_size: Annotated[int, Option(min=2, help="Over all processes together.")] = Settings.batch_size,
    optimiser: Annotated[str, Option(help="Any of timm's.")] = Settings.optimiser,
    lr: Annotated[float, Option(min=0, help="The peak, between a warm-up and a cosine decay.")] = Settings.lr,
    weight_decay: Annotated[float, Option(min=0)] = Settings.weight_decay,
    precision: Annotated[Precision, Option(help="bf16 and fp16 are mixed precision.")] = "fp32",
    seed: Annotated[int, Option(min=0)] = Settings.seed,
    size: Size = None,
    pretrained: Annotated[bool, Option(help="Start from the model's weights, or from random ones.")] = True,
    model_options: ModelOptions = None,
    workers: Workers = 0,
    checkpoint_seconds: Annotated[float, Option(min=0, help="Save this often, and after each epoch.")] = 60,
    overwrite: Overwrite = False,
) -> None:
    """Fine-tune a model through its conversion. Repeat the command to resume a run that was killed."""
    from anyangle_cli._train import TrainCommand

    TrainCommand(
        model=model,
        data=data,
        out=out,
        settings=Settings(epochs, batch_size, optimiser, lr, weight_decay=weight_decay, transform=transform, seed=seed),
        recipes=recipes or [],
        val=val,
        val_fraction=val_fraction,
        class_map=class_map,
        size=size,
        model_options=model_options or [],
        pretrained=pretrained,
        flip=flip,
        randaugment=randaugment,
        precision=precision,
        workers=workers,
        checkpoint_seconds=checkpoint_seconds,
        overwrite=overwrite,
    ).run()


@app.command()
@_one_line_errors()
def export(
    model: Model,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default, model.onnx in a saved folder, or NAME.onnx.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="FOLDER", help="Images to check the file on, in place of noise.")
    ] = None,
    size: Size = None,
    overwrite: Overwrite = False,
) -> None:
    """Write ONNX with a dynamic batch, and check it against onnxruntime."""
    from anyangle_cli._export import run_export

    run_export(model, out, data, size, overwrite)


@app.command()
@_one_line_errors()
def demo(
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="[IMAGE]...", help="By default, photos that scikit-image ships.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to save the picture. By default, anyangle-demo.png.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace --out even if it is no picture of the demo.")
    ] = False,
) -> None:
    """Compare pretrained resnet18 and resnet18_fme at each quarter turn, then train a small network on digits."""
    from anyangle_cli._demo import run_demo

    run_demo(images or [], out, overwrite)
