"""Segmenters: masks as people have them, training, the audit, and predictions for scenes."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import rasterio
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from sklearn.metrics import jaccard_score

from anyangle import from_pretrained
from anyangle.extend import IGNORED
from anyangle_cli._crops import CropExamples, covering
from anyangle_cli._errors import CommandError
from anyangle_cli._models.base import Model, image_config
from anyangle_cli._predict.masks import MaskPredictor
from anyangle_cli._predict.writers import MaskStyle
from anyangle_cli._reading.bands import Bands
from anyangle_cli._reading.coding import Coding
from anyangle_cli._reading.pairs import checked_pairs, pair_up
from anyangle_cli._training.augment import turned_with_labels
from anyangle_cli._training.scores import loss_of
from cli_support import contents, does, killed, refuses, run, succeeds

SMALL = ["--model-option", "encoder_depth=3", "--model-option", "decoder_channels=(8,8,8)"]
CLASSES = np.arange(20 * 32).reshape(20, 32) // 7 % 3
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def blotches(seed, shape):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 4) > 0


def picture(values, palette=None):
    image = Image.fromarray(values.astype(np.uint8))
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


@pytest.fixture(autouse=True)
def _folders():
    for folder in ("images", "masks"):
        Path(folder).mkdir()


def read_labels(ignore=None, masks="masks", size=(20, 32)):
    """The coding, and each image's labels."""
    pairs = pair_up(Path("images"), Path(masks), None)
    sizes, census = checked_pairs(pairs, pairs.images.files)
    coding, (height, width) = census.coding(ignore), size
    examples = CropExamples(pairs, covering(sizes, 32), 32, image_config(3, 32), Bands(), coding)
    return coding, examples.load(range(len(examples)))[1][:, 16 - height // 2 :, 16 - width // 2 :][:, :height, :width]


@pytest.mark.parametrize(
    ("name", "mask", "expected"),
    [
        ("a.png", picture(CLASSES > 0), CLASSES > 0),
        ("a_mask.png", picture((CLASSES > 0) * 255), CLASSES > 0),
        ("mask_A.gif", Image.fromarray(CLASSES > 0), CLASSES > 0),
        ("a.jpg.png", picture(CLASSES, COLOURS), CLASSES),
        ("a-mask.tif", picture(COLOURS[[0, 2, 1]][CLASSES]), CLASSES),
        ("a.png", picture(CLASSES * 127 + CLASSES // 2), CLASSES),
        ("a.tif", Image.fromarray((CLASSES * 1000).astype(np.uint16)), CLASSES),
        ("a.png", picture(np.where(CLASSES == 2, 255, CLASSES)), np.where(CLASSES == 2, IGNORED, CLASSES)),
        ("a.png", picture(np.dstack([np.full((20, 32, 3), 200), (CLASSES > 0) * 255])), CLASSES > 0),
    ],
    ids=["0/1", "0/255", "1 bit", "palette", "colours", "greys", "16 bits", "ignored", "a painted layer"],
)
def test_masks_as_people_have_them(name, mask, expected):
    picture(CLASSES).save("images/a.jpg")
    mask.save(f"masks/{name}")
    assert np.array_equal(read_labels()[1][0], expected)


def test_palettes_that_differ_are_read_by_colour_and_masks_may_lie_beside_their_images():
    for name, order in (("a", [0, 1, 2]), ("b", [2, 0, 1])):
        picture(CLASSES).save(f"images/{name}.png")
        picture(np.argsort(order)[CLASSES], COLOURS[order]).save(f"images/{name}_mask.png")
    coding, labels = read_labels("#008000", masks="images")
    assert coding.to_dict() == {"values": [0, "#800000"], "ignored": ["#008000"]}
    assert np.array_equal(labels, [np.where(CLASSES == 2, IGNORED, CLASSES)] * 2)
    assert MaskStyle.of(Coding.from_dict(coding.to_dict())).palette[:2].tolist() == COLOURS[:2].tolist()


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("form", ["as stored", "tagged too", "drawn upright"])
def test_an_exif_turn_applies_to_both(orientation, form):
    (exif := Image.Exif())[274] = orientation
    upright = np.rot90(CLASSES, {3: 2, 6: 3}[orientation])
    picture(CLASSES).save("images/a.jpg", exif=exif)
    is_upright = form == "drawn upright" and orientation == 6  # Only a shape can show that.
    picture(upright if is_upright else CLASSES).save("masks/a.png", exif=exif if form == "tagged too" else None)
    assert np.array_equal(read_labels(size=upright.shape)[1][0], upright)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"a.png": CLASSES}, r"b\.png has no mask"),
        ({"a.png": CLASSES, "b.png": CLASSES[:10]}, r"b\.png is 32×20, and its mask .* is 32×10"),
        ({"a.png": CLASSES, "a_mask.png": CLASSES, "b.png": CLASSES}, "two masks"),
        ({"a.png": CLASSES > 0, "b.png": (CLASSES > 0) * 255}, "holds 1, and .* holds 255"),
        ({"a.png": CLASSES * 0, "b.png": CLASSES * 0}, "two classes or more"),
        ({"a.jpg": CLASSES * 100, "b.png": CLASSES}, "JPEG blurs"),
        (
            {"a.png": np.arange(640).reshape(20, 32).clip(590) * 5 - 2950, "b.png": (CLASSES > 0) * 255},
            "smoothed edges",
        ),
    ],
)
def test_what_is_wrong_is_named(masks, message):
    for name in "ab":
        picture(CLASSES).save(f"images/{name}.png")
    for name, values in masks.items():
        picture(values).save(f"masks/{name}")
    with pytest.raises(CommandError, match=message):
        read_labels()


def test_masks_turn_with_their_images_and_are_never_interpolated():
    labels = torch.from_numpy(np.stack([blotches(seed, (40, 40)) * 7 for seed in range(6)]))
    images, turned = turned_with_labels(labels[:, None].float(), labels, "C")
    assert set(turned.unique().tolist()) == {IGNORED, 0, 7}
    assert ((images[:, 0] > 3.5) == (turned == 7)).double().mean() > 0.98


def test_the_loss_against_its_formula():
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(2, (2, 4, 5)).index_fill(1, torch.tensor(0), IGNORED)
    kept, wanted = logits.softmax(1)[:, :, 1:], labels[:, 1:]
    dice = [2 * kept[:, c][wanted == c].sum() / (kept[:, c].sum() + (wanted == c).sum()) for c in (0, 1)]
    torch.testing.assert_close(loss_of(logits, labels, 0.1), F.cross_entropy(logits, labels) + 1 - sum(dice) / 2)
    assert loss_of(logits, torch.full_like(labels, IGNORED), 0.1) == 0


def test_from_images_and_masks_to_an_audit_predictions_and_onnx():
    for seed in range(5):
        mask = blotches(seed, (48, 60 + seed))
        picture(mask * 120 + np.random.default_rng(seed).integers(0, 100, mask.shape)).save(f"images/{seed}.png")
        picture(mask * 255).save(f"masks/{seed}_mask.png")
    data = ["--data", "images", "--masks", "masks"]
    succeeds(
        "train",
        "smp:Unet/test_resnet",
        *SMALL,
        *data,
        *["--out", "unet", "--size", "32", "--epochs", "15", "--lr", "0.02", "--val-fraction", "0.2"],
    )
    assert json.loads(Path("unet/history.json").read_bytes())[-1]["validation"]["iou"] > 0.8
    assert type(from_pretrained("unet")) is smp.Unet

    said = succeeds("audit", "unet", "--recipe", "FME", *data, "--out", "report", "--angles", 8)
    plain, ours = json.loads(Path("report/audit.json").read_bytes())["models"]
    assert ("IoU, upright" in said, plain["is_invariant"], ours["is_invariant"]) == (True, False, True)
    does("predict unet --recipe FME --data images --out out --uncertainty")
    masks, truth, doubt = (
        np.concatenate([np.asarray(Image.open(name.format(seed))).ravel() for seed in range(5)])
        for name in ("out/{}.png", "masks/{}_mask.png", "out/{}.uncertainty.png")
    )
    assert jaccard_score(truth, masks, average="macro") == pytest.approx(ours["accuracy"]["upright"], abs=0.02)
    assert doubt[masks != truth].mean() > 2 * doubt[masks == truth].mean()

    succeeds("export", "unet", "--data", "images")
    session = onnxruntime.InferenceSession("unet/model.onnx")
    assert session.run(None, {"images": np.zeros((3, 3, 32, 32), np.float32)})[0].shape == (3, 2, 32, 32)
    assert json.loads(session.get_modelmeta().custom_metadata_map["masks"])["values"] == [0, 255]


GRID = {"crs": "EPSG:32618", "transform": rasterio.Affine(10, 2, 5e5, 1, -10, 4e6)}


def write_scene(path, values, **options):
    with rasterio.open(
        path, "w", "GTiff", *values.shape[:0:-1], len(values), dtype=values.dtype, **GRID, **options
    ) as file:
        file.write(values)


def read_scene(path):
    with rasterio.open(path) as file:
        assert {"crs": file.crs, "transform": file.transform} == GRID | {
            "crs": rasterio.CRS.from_user_input(GRID["crs"])
        }
        return file.read(1, masked=True)


@pytest.fixture
def own():
    """A user's own binary U-Net on five bands, with smp's own encoder."""
    model = smp.Unet("mobilenet_v2", 3, None, decoder_channels=(8, 8, 8), in_channels=5, classes=1)
    for _ in range(30):  # So that its norms pass the input on.
        logits = model(torch.randn(2, 5, 32, 32))
    model.segmentation_head[0].bias.data -= logits.median()
    torch.save(model.state_dict(), "own.pth")
    return ["smp:Unet/mobilenet_v2", *SMALL, "--weights", "own.pth", "--range", "0,4095"]


def test_a_scene_keeps_its_grid_and_its_nodata_and_turns_exactly(own):
    values = np.random.default_rng(0).integers(1, 4096, (5, 75, 102)).astype(np.uint16)
    values[:, :40, :45] = 0
    for turns in range(4):
        write_scene(f"images/{turns}.tif", np.rot90(values, turns, (1, 2)), nodata=0)
    succeeds("predict", *own, *["--recipe", "FME", "--data", "images", "--out", "out", "--tile", "32", "--uncertainty"])
    mask, doubt = read_scene("out/0.tif"), read_scene("out/0.uncertainty.tif")
    assert np.array_equal(mask.mask, values[0] == 0)
    assert np.array_equal(doubt.mask, mask.mask)
    assert set(mask.compressed()) == {0, 1}
    for turns in (1, 2, 3):
        assert np.array_equal(read_scene(f"out/{turns}.tif").data, np.rot90(mask.data, turns))


def test_memory_does_not_grow_with_the_scene(own, monkeypatch):
    monkeypatch.setattr(Model, "logits", lambda self, images: images[:, :2])
    monkeypatch.setattr(MaskPredictor, "preview", lambda *_: (picture(CLASSES), ""))
    answer, peaks = MaskPredictor.answer, []

    def measured(*arguments):
        tracemalloc.start()
        entry = answer(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return entry

    monkeypatch.setattr(MaskPredictor, "answer", measured)
    for name, side in (("a", 100), ("b", 600), ("c", 1900)):
        write_scene(f"images/{name}.tif", np.ones((5, side, side), np.uint16))
    succeeds("predict", *own, *["--data", "images", "--out", "out", "--tile", "256"])
    assert peaks[2] < 1.2 * peaks[1]


def test_training_on_a_scene_saves_its_bands_and_ignores_nodata():
    mask = blotches(0, (64, 64))
    write_scene("images/a.tif", (np.stack([mask, ~mask]) * 0.02 + 0.01).astype(np.float32))
    write_scene("masks/a.tif", np.where(np.arange(64) < 9, 99, mask * 10 + 10).astype(np.uint8)[None], nodata=99)
    arguments = [
        "--data",
        "images",
        "--masks",
        "masks",
        "--out",
        "unet",
        "--size",
        "32",
        "--epochs",
        "1",
        "--recipe",
        "FME",
    ]
    assert "classes are 10, 20, and 99 is ignored" in succeeds("train", "smp:Unet/test_resnet", *SMALL, *arguments)
    does("predict unet --data images --out out")
    assert set(read_scene("out/a.tif").compressed()) <= {10, 20}
    succeeds("export", "unet")
    bands = json.loads(onnxruntime.InferenceSession("unet/model.onnx").get_modelmeta().custom_metadata_map["bands"])
    assert np.allclose(bands["ranges"], [(0.01, 0.03)] * 2)


def test_no_input_is_replaced_and_masks_survive_a_kill(tmp_path, own, monkeypatch):
    for name in ("a.tif", "a.tiff", "b.tif"):
        write_scene(f"images/{name}", np.ones((5, 9, 9), np.uint16))
    refuses(
        "would replace the input",
        "predict",
        *own,
        *["--data", "images/b.tif", "--out", "images", "--overwrite"],
        leaving=tmp_path,
    )
    arguments = "predict", *own, *["--data", "images", "--out", "out"]
    killed(monkeypatch, MaskPredictor, "_maps", 5, *arguments)
    assert "1 of 3 images are done" in run(*arguments).stderr
    assert {path.name for path in contents(Path("out"))} == {
        "a.tif.tif",
        "a.tiff.tif",
        "b.tif",
        "predict.json",
        "previews.jpg",
    }
    Path("images/a.tiff").unlink()
    succeeds(*arguments, "--overwrite")
    assert {path.name for path in Path("out").glob("*.tif")} == {"a.tif", "b.tif"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train test_resnet --masks masks", "name a segmenter"),
        ("train smp:Unet/test_resnet", "Pass --masks"),
        ("train smp:Unet/test_resnet --masks masks --val images", "--val-masks goes with"),
        ("train smp:Unet --masks masks", "a decoder and an encoder"),
        ("predict smp:Unet/test_resnet", "untrained decoder"),
        ("audit test_resnet --masks masks", "--masks does not suit"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, arguments, message):
    refuses(message, *arguments.split(), "--data", "images", "--out", "out", leaving=tmp_path)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "anyangle_cli._models.smp", raising=False)
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    refuses(
        'pip install ".[segment]"',
        *["train", "smp:Unet/resnet18", "--data", "images", "--out", "out"],
        leaving=tmp_path,
    )
