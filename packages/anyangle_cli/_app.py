"""The commands and their options. Each imports torch only when it runs, so that help is quick."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from anyangle_cli._errors import note, one_line
from anyangle_cli._options import (
    LARGEST_SIZE,
    Bands,
    Calibrate,
    Classes,
    ClassMap,
    Device,
    Ignore,
    LabelColumn,
    Labels,
    Masks,
    Mean,
    MixedPrecision,
    Model,
    ModelOptions,
    Out,
    Overwrite,
    Ranges,
    Recipes,
    Size,
    Stack,
    Std,
    Weights,
    Workers,
)
from anyangle_cli._training.settings import ENSEMBLE_SHARE, Settings, Transform

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_MASK_BATCH = 8


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(message)
        warnings.filterwarnings("ignore", module="PIL")  # An image either reads, or gets an error of ours.
        warnings.filterwarnings("ignore", "torch.meshgrid")  # About Detectron2's code, which no user can change.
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
def predict(
    model: Model,
    data: Annotated[Path, Option(metavar="PATH", help="An image, or a folder of them.")],
    out: Out,
    recipes: Recipes = None,
    upright: Calibrate = None,
    tile: Annotated[int | None, Option(min=32, max=LARGEST_SIZE, help="A tile's side, for masks and objects.")] = None,
    uncertainty: Annotated[bool, Option("--uncertainty", help="Add how far the views disagree.")] = False,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="The least score of an object. By default, 0.3.")
    ] = None,
    size: Size = None,
    weights: Weights = None,
    classes: Classes = None,
    mean: Mean = None,
    std: Std = None,
    model_options: ModelOptions = None,
    bands: Bands = None,
    ranges: Ranges = None,
    stack: Stack = None,
    batch_size: Annotated[int, Option(min=1, help="For classes.")] = 16,
    device: Device = None,
    precision: MixedPrecision = "fp32",
    overwrite: Overwrite = False,
) -> None:
    """Write each image's class, mask or objects. Repeat the command to resume a run that was killed."""
    from anyangle_cli._arguments import parse_request
    from anyangle_cli._predict.command import PredictCommand

    request = parse_request(locals())
    options = tile, uncertainty, threshold, batch_size, device, precision, overwrite
    PredictCommand(model, data, out, request, recipes or [], upright, *options).run()


@app.command()
@_one_line_errors()
def audit(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Names, or saved folders.")],
    data: Annotated[Path, Option(metavar="FOLDER", help="Upright images, in class folders if they have labels.")],
    out: Out,
    recipes: Recipes = None,
    upright: Calibrate = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    no_labels: Annotated[bool, Option("--no-labels", help="The folders inside --data are no classes.")] = False,
    class_map: ClassMap = None,
    masks: Masks = None,
    ignore: Ignore = None,
    annotations: Annotated[Path | None, Option(metavar="PATH", help="Objects: COCO JSON, Pascal VOC or YOLO.")] = None,
    angles: Annotated[int | None, Option(help="How many: a multiple of 4. By default 64, or 16 for objects.")] = None,
    every_angle: Annotated[
        bool, Option("--every-angle", help="Run each image at each angle, not at a share of them.")
    ] = False,
    most: Annotated[int | None, Option(min=1, help="Use only this many images, spread over the classes.")] = None,
    size: Size = None,
    weights: Weights = None,
    classes: Classes = None,
    mean: Mean = None,
    std: Std = None,
    model_options: ModelOptions = None,
    bands: Bands = None,
    ranges: Ranges = None,
    stack: Stack = None,
    batch_size: Annotated[int | None, Option(min=1, help="By default 16, or 2 for masks.")] = None,
    workers: Workers = 0,
    device: Device = None,
    precision: MixedPrecision = "fp32",
    overwrite: Overwrite = False,
) -> None:
    """Measure how much rotation hurts each model, write a report, and recommend what to do."""
    from anyangle_cli._arguments import parse_request, taking
    from anyangle_cli._audit.command import AuditCommand
    from anyangle_cli._audit.inputs import Inputs

    inputs, request = taking(Inputs, locals()), parse_request(locals())
    AuditCommand(models, inputs, out, request, recipes or [], upright, device, precision, overwrite).run()


@app.command()
@_one_line_errors()
def convert(
    model: Model,
    out: Out,
    recipes: Recipes = None,
    data: Annotated[Path | None, Option(metavar="FOLDER", help="Images to calibrate Route or FRPC on.")] = None,
    size: Size = None,
    weights: Weights = None,
    classes: Classes = None,
    mean: Mean = None,
    std: Std = None,
    model_options: ModelOptions = None,
    bands: Bands = None,
    ranges: Ranges = None,
    stack: Stack = None,
    overwrite: Overwrite = False,
) -> None:
    """Apply recipes to a model, by default FME, and save it."""
    from anyangle_cli._arguments import parse_request
    from anyangle_cli._convert import run_convert

    run_convert(model, out, parse_request(locals()), recipes or [], data, overwrite)


@app.command()
@_one_line_errors()
def train(
    model: Model,
    data: Annotated[
        Path, Option(metavar="FOLDER", help="Images: in a folder for each class, or with --labels or --masks.")
    ],
    out: Out,
    recipes: Recipes = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    class_map: ClassMap = None,
    masks: Masks = None,
    ignore: Ignore = None,
    val: Annotated[Path | None, Option(metavar="FOLDER", help="Images to validate on.")] = None,
    val_labels: Annotated[Path | None, Option(metavar="FILE", help="The --labels of --val.")] = None,
    val_masks: Annotated[Path | None, Option(metavar="FOLDER", help="The --masks of --val.")] = None,
    val_fraction: Annotated[float, Option(min=0, max=0.5, help="Without --val, hold out this much of --data.")] = 0.1,
    transform: Annotated[
        Transform, Option(help="A: a quarter turn. B: any angle. C: any angle, and a scale from 0.5 to 1.5.")
    ] = Settings.transform,
    randaugment: Annotated[int, Option(min=0, max=10, help="RandAugment's magnitude. 0 is off.")] = 0,
    flip: Annotated[bool, Option(help="Mirror half of the images. That changes the meaning of some labels.")] = False,
    epochs: Annotated[int, Option(min=1)] = Settings.epochs,
    ensemble_share: Annotated[
        float | None,
        Option(min=0, max=1, help="The last part of the run, in which FME runs all its views. By default a quarter."),
    ] = None,
    batch_size: Annotated[int | None, Option(min=2, help="Over all processes. By default 32, or 8 for masks.")] = None,
    optimiser: Annotated[str, Option(help="Any of timm's.")] = Settings.optimiser,
    lr: Annotated[float, Option(min=0, help="The peak, between a warm-up and a cosine decay.")] = Settings.lr,
    weight_decay: Annotated[float, Option(min=0)] = Settings.weight_decay,
    precision: MixedPrecision = "fp32",
    seed: Annotated[int, Option(min=0)] = Settings.seed,
    pretrained: Annotated[bool, Option(help="Start from the model's weights, or from random ones.")] = True,
    size: Size = None,
    weights: Weights = None,
    classes: Classes = None,
    mean: Mean = None,
    std: Std = None,
    model_options: ModelOptions = None,
    bands: Bands = None,
    ranges: Ranges = None,
    stack: Stack = None,
    workers: Workers = 0,
    checkpoint_seconds: Annotated[float, Option(min=0, help="Save this often, and after each epoch.")] = 60,
    overwrite: Overwrite = False,
) -> None:
    """Fine-tune a model through its conversion. Repeat the command to resume a run that was killed."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Before torch loads. It saves the large maps' page faults.
    from anyangle_cli._arguments import parse_request, taking
    from anyangle_cli._train import TrainCommand
    from anyangle_cli._training.tasks import Data

    batch_size = batch_size or (_MASK_BATCH if masks else Settings.batch_size)
    if ensemble_share is None:  # Without a transform, only the ensemble shows the network turned images.
        ensemble_share = 1.0 if transform == "none" else ENSEMBLE_SHARE
    TrainCommand(
        model=model,
        data=taking(Data, {**locals(), "images": data}),
        out=out,
        settings=Settings(
            epochs,
            batch_size,
            optimiser,
            lr,
            weight_decay=weight_decay,
            transform=transform,
            seed=seed,
            ensemble_share=ensemble_share,
        ),
        request=parse_request(locals()),
        recipes=recipes or [],
        model_options=model_options or [],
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
    weights: Weights = None,
    classes: Classes = None,
    mean: Mean = None,
    std: Std = None,
    model_options: ModelOptions = None,
    bands: Bands = None,
    ranges: Ranges = None,
    stack: Stack = None,
    overwrite: Overwrite = False,
) -> None:
    """Write ONNX with a dynamic batch, and check it against onnxruntime."""
    from anyangle_cli._arguments import parse_request
    from anyangle_cli._export import run_export

    run_export(model, out, parse_request(locals()), data, overwrite)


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
