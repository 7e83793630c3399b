"""What `predict` and `tiled` add to the model's own time."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import segmentation_models_pytorch as smp
import skimage.data
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import anyangle_timm  # noqa: F401
from anyangle import FME, convert_model, tiled
from anyangle.extend import Tiles
from anyangle_cli._app import app
from benchmarks.speed.measure import Bench, inference
from benchmarks.tables import Row, ratio

BATCH = 16
PHOTOS = {(500, 375): 10 * BATCH, (4032, 3024): 2 * BATCH}
CLASSIFIERS = ("resnet18", "resnet18_fme", "resnet50")
SCENES = ((1, 700, 900, 256), (1, 1200, 1300, 512), (4, 300, 300, 128))
"""Images, their height and width, and a tile's side."""


def _predict(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        app(["predict", *map(str, arguments), "--overwrite"], standalone_mode=False)


def predicting(bench: Bench) -> Iterator[Row]:
    """For each further photo: a run on one batch is subtracted, since it holds the start-up and the previews."""
    yield ["`predict`", *(f"JPEGs of {width}×{height}" for width, height in PHOTOS), "once, seconds"]
    with tempfile.TemporaryDirectory() as temporary:
        root, photo = Path(temporary), Image.fromarray(skimage.data.coffee())
        for size, count in PHOTOS.items():
            photo.resize(size).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            for name, total in (("few", BATCH), ("many", BATCH + count)):
                (folder := root / f"{name}{size[0]}").mkdir()
                for index in range(total):
                    (folder / f"{index}.jpg").write_bytes(jpeg.getvalue())
        for name in CLASSIFIERS:
            save_for_hf(model := timm.create_model(name), root / name, safe_serialization=True)
            model = bench.place(model).to(memory_format=torch.channels_last)
            one_batch = inference(model, bench.randn(BATCH, 3, 224, 224).contiguous(memory_format=torch.channels_last))
            run = functools.partial(_predict, root / name, "--out", root / "out", "--device", bench.device, "--data")
            cells, fixed = [], []
            for size, count in PHOTOS.items():
                work = {each: functools.partial(run, root / f"{each}{size[0]}") for each in ("few", "many")}
                work["model"] = lambda step=one_batch, count=count: [step() for _ in range(count // BATCH)]
                times = bench.times(work, rounds=3)
                cells.append(ratio((times["many"] - times["few"]) / times["model"], 1.15))
                fixed.append(times["few"] - (times["many"] - times["few"]) * BATCH / count)
            yield [f"`{name}`", *cells, f"{fixed[0] / 1000:.1f}"]


def tiling(bench: Bench) -> Iterator[Row]:
    yield ["`tiled`", *(f"{count} × {width}×{height}, tiles of {side}" for count, height, width, side in SCENES)]
    for title, classes, recipes in (("2 classes", 2, []), ("20 classes", 20, []), ("2 classes, `FME()`", 2, [FME()])):
        model = smp.Unet("resnet18", encoder_weights=None, classes=classes)
        model = bench.place(convert_model(model, *recipes) if recipes else model)
        cells = []
        for count, height, width, side in SCENES:
            tile = inference(model, bench.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last))
            tiles = len(Tiles(side).starts(height)) * len(Tiles(side).starts(width))
            work = {
                "tiles": lambda tile=tile, tiles=tiles: [tile().shape for _ in range(tiles)],
                "ours": inference(functools.partial(tiled, model, size=side), bench.randn(count, 3, height, width)),
            }
            times = bench.times(work, rounds=1 if recipes else 3)
            cells.append(ratio(times["ours"] / times["tiles"], 1.1))
        yield [f"U-Net, {title}", *cells]
