"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from anyangle_cli._training.settings import Precision

LARGEST_SIZE = 4096

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A timm name, a saved folder, or smp:Unet/resnet18, hf:NAME or torchvision:NAME."
    ),
]
Out = Annotated[Path, Option(metavar="FOLDER", help="Where to save the results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]
Recipes = Annotated[
    list[str] | None, Option("--recipe", help="As in Python: FME, or 'FME(views=c8, reduce=mean)'. Repeat it for more.")
]
Calibrate = Annotated[Path | None, Option("--calibrate", metavar="FOLDER", help="Upright images to fit a router on.")]

Size = Annotated[int | None, Option(min=2, max=LARGEST_SIZE, help="The input's side. By default, the model's own.")]
ModelOptions = Annotated[
    list[str] | None, Option("--model-option", metavar="KEY=VALUE", help="For the host's builder. Repeat it for more.")
]
Weights = Annotated[
    Path | None, Option(metavar="FILE", help="Your own state dict for the model: .pth or .safetensors.")
]
Classes = Annotated[Path | None, Option(metavar="FILE", help="The names of its classes: one on each line, or JSON.")]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Subtracted from values of 0 to 1. By default, the model's own.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by.")]

Bands = Annotated[str | None, Option(metavar="3,2,1", help="The bands of a raster to use, from 1. By default, all.")]
Ranges = Annotated[
    list[str] | None,
    Option("--range", metavar="LOW,HIGH", help="The values for black and white: once, or for each band."),
]
Stack = Annotated[Literal["channels", "slices"] | None, Option(help="What the pages of a TIFF are.")]

Labels = Annotated[
    Path | None, Option(metavar="FILE", help="A CSV of file names and labels, in place of class folders.")
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column of --labels that holds them.")]
ClassMap = Annotated[
    Path | None, Option(metavar="FILE", help="The model's label for each class: JSON, or a class on each line.")
]
Masks = Annotated[Path | None, Option(metavar="FOLDER", help="A mask for each image, under its name or with _mask.")]
Ignore = Annotated[str | None, Option(metavar="VALUE", help="The masks' value for pixels that do not count, or none.")]

Workers = Annotated[int, Option(min=0, help="Further processes that read images. They pay with a GPU.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default, an accelerator if there is one.")]
MixedPrecision = Annotated[Precision, Option(help="bf16 and fp16 are mixed precision.")]
