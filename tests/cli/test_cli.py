import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import tifffile
import timm
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

from anyangle_cli import _demo, _images
from anyangle_cli._app import app
from anyangle_cli._errors import CommandError
from anyangle_cli._images import read_image
from anyangle_cli._ownership import demo_size, is_ours
from anyangle_cli._training.curves import save_curves
from cli_support import refuses


def answers(output):
    """The table's two columns of answers."""
    rows = [re.split(r"\s*[│|]\s*", line)[3:5] for line in output.splitlines() if "°" in line]
    return [row[0] for row in rows], [row[1] for row in rows]


def test_the_demo(tmp_path):
    command = [sys.executable, "-X", "utf8", "-m", "anyangle_cli", "demo"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, encoding="utf-8").stdout
    plain, ours = answers(output)
    assert len(ours) == 16
    assert "cat" in ours[0]
    assert all(len(set(ours[first : first + 4])) == 1 < len(set(plain[first : first + 4])) for first in range(0, 16, 4))
    assert "FRPC" in output
    assert "SDropout" in output
    assert float(re.search(r"([\d.]+)% of 360 held-out", output)[1]) > 80
    with Image.open(tmp_path / "anyangle-demo.png") as picture:
        assert picture.width == 1000


@pytest.fixture
def demo(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_demo, "train_on_digits", lambda: (timm.create_model("test_resnet"), 0.0, 0))
    Image.fromarray(skimage.data.coffee()).save("coffee.png")
    return lambda *arguments: CliRunner().invoke(app, ["demo", *arguments], env={"COLUMNS": "200"})


def test_own_images_and_their_names_stay_text(demo, tmp_path):
    name = "[red]$x^{$ é :cat:.JPG"
    Image.fromarray(skimage.data.coffee()).save(name, "JPEG")
    Image.new("L", (1, 50_000)).save("thin.png")
    result = demo(name, "thin.png", "--out", "own.png")
    assert result.exit_code == 0, result.output
    assert name in result.output
    assert answers(result.output)[1][0].startswith("espresso")
    assert (tmp_path / "own.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "Cannot read missing.png as an image: No such file"),
        (["esc\x1b[2J\n.png"], r"esc\x1b[2J\n.png"),
        (["."], "Cannot read . as an image"),
        (["text.png"], "Cannot read text.png"),
        (["cut.png"], "truncated"),
        (["float.tif"], "32-bit"),
        (["coffee.png"] * 17, "at most 16"),
        (["--out", "nowhere/out.png"], "folder that exists"),
        (["--out", "out.txt"], ".png file"),
        (["coffee.png", "--out", "./coffee.png"], "would overwrite"),
    ],
)
def test_bad_input_gives_one_line(demo, tmp_path, arguments, message):
    (tmp_path / "text.png").write_text("no image")
    (tmp_path / "cut.png").write_bytes((tmp_path / "coffee.png").read_bytes()[:9000])
    Image.new("F", (8, 8)).save("float.tif")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = demo(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_demo_redraws_only_its_own_picture(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(_demo, "_pretrained", lambda name: timm.create_model("test_resnet").eval())
    assert [demo("coffee.png").exit_code for _ in range(2)] == [0, 0]
    save_curves([{"epoch": 1, "train": {"loss": 1, "top1": 1}}], tmp_path / "curves.png")
    for name in ("anyangle-demo.png", "mine.png"):
        shutil.copy("coffee.png", name)
    refuses("not even --overwrite", "demo", "--overwrite", leaving=tmp_path)
    for name in ("mine.png", "curves.png"):
        refuses("exists already", "demo", "--out", name, leaving=tmp_path)
    assert demo("coffee.png", "--out", "mine.png", "--overwrite").exit_code == 0
    assert read_image(tmp_path / "mine.png").width == 1000


@pytest.mark.parametrize("photos", range(1, _demo.MOST_IMAGES + 1))
def test_the_demos_picture_is_ours_at_any_height(tmp_path, photos):
    Figure(figsize=[pixels / 100 for pixels in demo_size(photos)]).savefig(tmp_path / "picture.png", dpi=100)
    assert is_ours(tmp_path / "picture.png")


def test_an_oversized_image_is_refused(demo, monkeypatch):
    monkeypatch.setattr(_images, "MOST_PIXELS", 1000)
    assert "600×400 pixels, and the limit is 1,000" in demo("coffee.png").stderr


def test_a_failed_download_gives_one_line(demo, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    assert demo().stderr == "anyangle: Cannot download the weights of resnet18 from huggingface.co: no route\n"


GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)
DEEP = GREY.astype(np.uint16) * 257


def turned_with_exif(path, pixels=GREY):
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it clockwise.
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)


def in_twelve_bits(path):
    bits = np.unpackbits(np.round(GREY / 255 * 4095).astype(">u2").view(np.uint8)).reshape(12, 20, 16)
    tifffile.imwrite(path, np.packbits(bits[..., 4:]).reshape(12, 30), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(20)
        tiff.pages[0].tags["BitsPerSample"].overwrite(12)


def with_second_page(path, page, **options):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(GREY)
        tiff.write(page, **options)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", Image.fromarray(GREY).save),
        ("palette.gif", Image.fromarray(GREY).convert("P").save),
        ("alpha.png", Image.fromarray(GREY).convert("RGBA").save),
        ("print.tif", Image.fromarray(GREY).convert("CMYK").save),
        ("deep.png", Image.fromarray(DEEP).save),
        ("deep.tif", Image.fromarray(DEEP.astype(">u2")).save),
        ("white_is_zero.tif", lambda path: tifffile.imwrite(path, ~DEEP, photometric="miniswhite")),
        ("twelve_bits.tif", in_twelve_bits),
        ("pyramid.tif", lambda path: with_second_page(path, GREY[::2, ::2], subfiletype=1)),
        ("masked.tif", lambda path: with_second_page(path, GREY > 0, subfiletype=4, photometric="mask")),
        ("deep_phone.png", lambda path: turned_with_exif(path, DEEP)),
        ("deep_phone.tif", lambda path: turned_with_exif(path, DEEP)),
        ("phone.png", turned_with_exif),
        ("phone.tif", turned_with_exif),
    ],
)
def test_images_as_people_save_them(tmp_path, name, save):
    save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), np.stack([GREY] * 3, axis=2))


def test_a_stack_is_not_taken_for_its_first_page(tmp_path):
    with_second_page(tmp_path / "channels.tif", 255 - GREY)
    with pytest.raises(CommandError, match=r"channels\.tif as an image: it is a stack"):
        read_image(tmp_path / "channels.tif")


def test_what_transparency_hides_stays_hidden(tmp_path):
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
