"""`anyangle demo`: a pretrained model becomes rotation-proof, and a converted one trains."""

import time
from collections.abc import Sequence
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image, ImageOps
from rich.console import Console
from rich.table import Table
from rich.text import Text
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torch import nn

import anyangle_timm  # noqa: F401
from anyangle import describe
from anyangle_cli._digits import train_on_digits
from anyangle_cli._errors import CommandError, explained, printable
from anyangle_cli._images import read_image
from anyangle_cli._output import Output
from anyangle_cli._picture import TURNS, Answer, Comparison, save_picture

MODELS = ("resnet18", "resnet18_fme")
MOST_IMAGES = 16


def run_demo(paths: Sequence[Path], named: Path | None, overwrite: bool) -> None:
    out = named or Path("anyangle-demo.png")
    _check_arguments(paths, out)
    output = Output.of_demo(out, overwrite, is_named=named is not None)
    output.check()
    photos = [(printable(path.name), _square(read_image(path))) for path in paths] or _sample_photos()
    models = {name: _pretrained(name) for name in MODELS}
    comparisons = [
        Comparison(title, photo, {name: _answers(model, photo) for name, model in models.items()})
        for title, photo in photos
    ]
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_table(comparisons))
    with output.saving() as staging, explained(f"Cannot write {out}"):
        save_picture(comparisons, staging / out.name)
    console.print(f"Saved the picture as {printable(out)}\n", soft_wrap=True)

    console.print("Training a converted network on handwritten digits, turned by any angle ...")
    start = time.perf_counter()
    model, accuracy, count = train_on_digits()
    console.print(describe(model), soft_wrap=True)
    console.print(
        f"{accuracy:.1%} of {count} held-out turned digits correct, after {time.perf_counter() - start:.0f} s."
    )


def _check_arguments(paths: Sequence[Path], out: Path) -> None:
    if len(paths) > MOST_IMAGES:
        raise CommandError(f"The demo shows at most {MOST_IMAGES} images, and got {len(paths)}.")
    if out.suffix.lower() != ".png" or out.is_dir() or not out.parent.is_dir():
        raise CommandError(f"--out must be a .png file in a folder that exists, not {out}.")
    if out.exists() and any(path.exists() and path.samefile(out) for path in paths):
        raise CommandError(f"The picture would overwrite the image {out}. Choose another --out.")


def _square(photo: Image.Image) -> Image.Image:
    """The middle of the photo: the model's own preprocessing would crop the rest away."""
    return ImageOps.fit(photo, (256, 256), Image.Resampling.BICUBIC)


def _sample_photos() -> list[tuple[str, Image.Image]]:
    samples = {
        "cat": skimage.data.chelsea(),
        "coffee": skimage.data.coffee(),
        "motorcycle": skimage.data.stereo_motorcycle()[0],
        "rocket": skimage.data.rocket(),
    }
    return [(title, _square(Image.fromarray(pixels))) for title, pixels in samples.items()]


def _pretrained(name: str) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=True).eval()
    except OSError as error:
        raise CommandError(f"Cannot download the weights of {name} from huggingface.co: {error}") from error


@torch.no_grad()
def _answers(model: nn.Module, photo: Image.Image) -> list[Answer]:
    image = create_transform(**resolve_model_data_config(model))(photo)
    confidences, indices = model(torch.stack([image.rot90(turn // 90, (1, 2)) for turn in TURNS])).softmax(1).max(1)
    labels = ImageNetInfo()
    return [
        Answer(labels.index_to_description(index).partition(",")[0], confidence)
        for index, confidence in zip(indices.tolist(), confidences.tolist(), strict=True)
    ]


def _table(comparisons: Sequence[Comparison]) -> Table:
    table = Table("image", "turn", *MODELS)
    for comparison in comparisons:
        for place, turn in enumerate(TURNS):
            answers = (str(comparison.answers[name][place]) for name in MODELS)
            table.add_row(Text("" if place else comparison.title), f"{turn}°", *answers)
        table.add_section()
    return table
