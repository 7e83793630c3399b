"""Every band reaches the model, unrounded and in its own range."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image, ImageOps

from anyangle_cli._errors import CommandError
from anyangle_cli._folders import scan
from anyangle_cli._reading.bands import Bands, Scaled
from anyangle_cli._reading.rasters import upright_array
from anyangle_cli._reading.scenes import opened
from anyangle_cli._reading.survey import fitted_bands
from cli_support import does, refuses, reopened, run, saved_model, table

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

VALUES = np.random.default_rng(0).integers(1, 4096, (5, 20, 30)).astype(np.uint16)
RAW = Bands(ranges=[(0, 4096)])


def scaled(file, bands=RAW, channels=5):
    with opened(Path(), file, bands.stack) as scene:
        return Scaled(scene, bands, channels).whole().numpy()


def write(path, values, driver="GTiff", **options):
    count, height, width = values.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=values.dtype, **options) as file:
        file.write(values)


@pytest.mark.parametrize(
    "save",
    [
        lambda: tifffile.imwrite("a.tif", VALUES.transpose(1, 2, 0), photometric="minisblack", planarconfig="contig"),
        lambda: tifffile.imwrite("a.tif", VALUES, photometric="minisblack", planarconfig="separate", byteorder=">"),
        lambda: tifffile.imwrite("a.tif", VALUES, imagej=True, metadata={"axes": "CYX"}),
        lambda: tifffile.imwrite(
            "a.tif", VALUES, ome=True, photometric="minisblack", metadata={"axes": "CYX"}, bigtiff=True
        ),
        lambda: write("a.tif", VALUES.astype(np.float32), compress="lzw", tiled=True),
        lambda: write("a.tif", VALUES.astype(np.int16), compress="zstd"),
    ],
    ids=["interleaved", "planar", "ImageJ's pages", "OME's pages", "float", "signed"],
)
def test_every_layout_gives_the_same_values(save):
    save()
    assert np.array_equal(scaled("a.tif") * 4096, VALUES)


def test_a_deep_png_keeps_its_bits_and_a_tiff_its_orientation():
    write("a.png", VALUES[:3], "PNG")
    assert np.array_equal(scaled("a.png", channels=3) * 4096, VALUES[:3])
    for orientation in range(1, 9):
        tifffile.imwrite(f"{orientation}.tif", VALUES[0], extratags=[(274, "H", 1, orientation)])
        (picture := Image.fromarray(VALUES[0])).getexif()[274] = orientation
        assert np.array_equal(scaled(f"{orientation}.tif", channels=1)[0] * 4096, ImageOps.exif_transpose(picture))
        assert np.array_equal(upright_array(VALUES[0], orientation), ImageOps.exif_transpose(picture))


def test_a_stack_is_asked_about():
    tifffile.imwrite("a.tif", VALUES, photometric="minisblack")
    with pytest.raises(CommandError, match=r"stack of 5 pages.*--stack channels or --stack slices"):
        scaled("a.tif")
    assert np.array_equal(scaled("a.tif", Bands(RAW.ranges, stack="channels")) * 4096, VALUES)
    tifffile.imwrite("a.tif", VALUES[:4].reshape(2, 2, 20, 30), imagej=True, metadata={"axes": "ZCYX"})
    assert scan(Path(), "slices").files == ["a.tif#1", "a.tif#2"]
    assert np.array_equal(scaled("a.tif#2", Bands(RAW.ranges, stack="slices"), 2) * 4096, VALUES[2:4])


def test_a_fourth_band_is_data_unless_it_is_a_mask_in_every_file():
    bands = (VALUES[:4] >> 4).astype(np.uint8)
    masked = np.concatenate([bands[:3], (bands[3:] > 99) * np.uint8(255)])
    for name, values in (("infrared.tif", bands), ("masked.tif", masked)):
        tifffile.imwrite(name, values.transpose(1, 2, 0), photometric="rgb")
    assert fitted_bands(Path(), ["infrared.tif", "masked.tif"], Bands(), Bands(), 3)[1] == 4
    assert fitted_bands(Path(), ["masked.tif"], Bands(), Bands(), 3) == (Bands(), 3)
    assert np.allclose(scaled("masked.tif", Bands(), 3), np.where(masked[3], bands[:3] / 255, np.nan), equal_nan=True)
    with pytest.raises(CommandError, match=r"has 4 bands of 8-bit values, and the model takes 3.*--bands 1,2,3"):
        scaled("infrared.tif", Bands(), 3)
    assert np.allclose(scaled("infrared.tif", Bands(chosen=[4, 1, 2]), 3), bands[[3, 0, 1]] / 255)


@pytest.mark.parametrize("nodata", [-9999, np.nan, -3.4e38])
def test_nodata_stays_out_of_the_ranges(nodata):
    values = np.random.default_rng(0).uniform([[[10]], [[-1]]], [[[20]], [[1]]], (2, 100, 100)).astype(np.float32)
    values[:, :30], values[0, 50, 50] = nodata, 1e9
    write("a.tif", values, nodata=nodata)
    bands, _ = fitted_bands(Path(), ["a.tif"], Bands(), Bands(), 3)
    assert np.allclose(bands.ranges, [(10, 20), (-1, 1)], atol=0.05)
    assert np.isnan(found := scaled("a.tif", bands, 2)).all(0).sum() == 3000
    assert np.nanmax(found) < 10


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VALUES[:1], "integer values up to 40.*nearly black.*--range"),
        (VALUES[:1].astype(np.int16), "no fixed range"),
        (VALUES[:1] / np.float32(2e5), "nearly black"),
        (VALUES[:1] / np.float32(10), "floating-point values such as"),
        (VALUES, "has 5 bands of integer values, and the model takes 3 bands"),
    ],
)
def test_a_model_without_ranges_is_given_nothing_that_it_cannot_see(values, message):
    write("a.tif", values)
    with pytest.raises(CommandError, match=message):
        scaled("a.tif", Bands(), 3)


def test_full_range_values_need_no_option():
    write("a.tif", VALUES[:1] * 16)
    assert np.allclose(scaled("a.tif", Bands(), 3), VALUES[:1] * 16 / 65535)


@pytest.mark.parametrize(
    ("count", "dtype", "top", "options"),
    [
        (4, np.uint8, 255, {"photometric": "rgb"}),
        (13, np.uint16, 4095, {"photometric": "minisblack", "planarconfig": "contig"}),
        (1, np.float32, 0.02, {}),
    ],
    ids=["near infrared", "13 bands of 12 bits", "float"],
)
def test_classes_that_differ_in_the_last_band_are_learnt(tmp_path, count, dtype, top, options):
    generator = np.random.default_rng(0)
    for name, level in (("dry", 0.1), ("wet", 0.6)):
        Path("data", name).mkdir(parents=True)
        for number in range(4):
            values = generator.uniform(0.1, 0.9, (32, 32, count))
            values[..., -1] = generator.uniform(level, level + 0.3, (32, 32))
            tifffile.imwrite(f"data/{name}/{number}.tif", (values * top).astype(dtype).squeeze(), **options)
    saved_model("model", ["a", "b"])
    does("train model --data data --out out --epochs 25 --lr 0.01 --transform A --recipe FME")
    assert reopened("out").conv1[0].in_channels == count
    assert reopened("out")(torch.zeros(1, count, 32, 32)).shape == (1, 2)
    low, high = json.loads(Path("out/config.json").read_bytes())["_anyangle"]["bands"]["ranges"][-1]
    assert (low / top, high / top) == pytest.approx((0.1, 0.9), abs=0.01)
    Image.new("RGB", (32, 32)).save("data/dry/photo.png")
    result = run(*["predict", "out", "--data", "data", "--out", "answers"])
    assert f"photo.png is an 8-bit photo, and the model takes {count} band" in result.stderr
    assert [file for file, row in table("answers").items() if not file.startswith(row["label"])] == []
    if count == 13:
        refuses(
            "differ in their bands",
            *["train", "model", "--data", "data", "--out", "other", "--val-fraction", "0"],
            leaving=tmp_path,
        )
