"""What the commands read of a folder, what they say of the rest, and how they end when memory runs out."""

import errno
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import Image, ImageOps

from anyangle_cli import _convert, _images, _recipes, _train
from anyangle_cli._audit import command
from anyangle_cli._errors import CommandError
from anyangle_cli._folders import scan
from anyangle_cli._images import read_image
from anyangle_cli._training import loop
from cli_support import COLOURS, colour_folder, refuses, run, saved_model

# Large flat blocks, which lossy formats keep, and which tell all eight orientations apart.
PHOTO = Image.fromarray(np.array([[0, 50, 100], [150, 200, 250]], np.uint8).repeat(32, 0).repeat(32, 1)).convert("RGB")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colour_folder(tmp_path / "data", each=2)
    saved_model("model", list(COLOURS))
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def add(*paths):
    for path in (Path("data", path) for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("no image")


def test_all_that_is_passed_over_is_named():
    add(".22 calibre/0.png", "raw/0.dng", "raw/1.DNG", "red/.2.png", "red/.old/0.png", "red/2", "blue/2.jxl")
    Path("data/empty").mkdir()
    Path("data/linked").symlink_to("unmounted")
    folder = scan(Path("data"))
    assert (folder.classes(), len(folder.files)) == (list(COLOURS), 6)
    assert {line.replace("\\", "/") for line in folder.passed_over} == {
        "Passed over the folder data/.22 calibre: its name starts with a dot.",
        "Passed over the folder data/empty: it holds no image that can be read.",
        "Passed over the folder data/raw: it holds no image that can be read.",
        "Passed over data/linked: it is a link that leads nowhere.",
        "Passed over 2 .dng files, such as data/raw/0.dng.",
        "Passed over 1 .jxl file, data/blue/2.jxl.",
        "Passed over 1 extensionless file, data/red/2.",
        "Passed over 1 hidden file, data/red/.2.png.",
        "Passed over 1 hidden folder, data/red/.old.",
    }


def test_clutter_gets_no_word():
    add(".DS_Store", "red/Thumbs.db", "red/._0.png", "__MACOSX/red/0.png", ".ipynb_checkpoints/0.png", ".git/HEAD")
    assert scan(Path("data")).passed_over == []


def test_a_folder_without_images_says_what_it_holds():
    add("raw/0.dng")
    with pytest.raises(CommandError, match=r"holds no images\. Passed over 1 \.dng file"):
        scan(Path("data/raw"))


@pytest.mark.parametrize(
    "arguments",
    [
        "train model --data data --epochs 1",
        "train model --data clean --val data --epochs 1",
        "audit model --data data --angles 4 --most 1",
        "convert model --data data --recipe FRPC --size 64",
    ],
)
def test_every_command_says_what_it_passed_over(tmp_path, arguments):
    colour_folder(tmp_path / "clean", each=2)
    add("raw/0.dng")
    result = run(*arguments.split(), "--out", "out")
    assert result.exit_code == 0, result.output
    assert result.stderr.count("raw: it holds no image") == 1


def assert_shows(path, expected):
    got = read_image(Path(path))
    assert got.size == expected.size
    assert np.abs(np.asarray(got, float) - np.asarray(expected)).max() < 25  # The blocks differ by 50.


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phone.jpg", {}),
        ("phone.HEIC", {}),
        ("stereo.mpo", {"save_all": True, "append_images": [ImageOps.invert(PHOTO)]}),
    ],
)
def test_photos_are_found_and_come_upright(name, options, orientation):
    tagged = PHOTO.copy()
    tagged.getexif()[0x0112] = orientation
    PHOTO.save(f"data/red/{name}", exif=tagged.getexif().tobytes(), **options)
    assert f"red/{name}" in scan(Path("data")).files
    assert_shows(f"data/red/{name}", ImageOps.exif_transpose(tagged))


def test_a_cut_heic_gives_one_line(tmp_path):
    PHOTO.save(path := Path("data/red/cut.heic"))
    path.write_bytes(path.read_bytes()[:-40])
    refuses("cut.heic as an image", "audit", "model", "--data", "data", "--out", "out", leaving=tmp_path)


def exif(*entries):
    """From a tag, a type, a count and up to four bytes for each entry."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "entry",
    [(282, 2, 3, b"72"), (271, 11, 1, b"\0\0\x80?"), (296, 2, 2, b"2"), (34665, 2, 2, b"x"), (34853, 7, 4, b"none")],
    ids=["resolution as text", "make as float", "unit as text", "pointer as text", "GPS as bytes"],
)
def test_a_mistyped_exif_tag_does_not_stop_the_turn(suffix, entry):
    PHOTO.save(f"phone.{suffix}", exif=exif((274, 3, 1, b"\6"), entry), quality=95)
    assert_shows(f"phone.{suffix}", PHOTO.rotate(-90, expand=True))


@pytest.mark.parametrize("entry", [(274, 2, 4, b"top"), (274, 3, 1, b"\x09"), (274, 7, 2, b"\xff\xff")])
def test_an_orientation_that_names_no_turn_is_ignored(entry):
    PHOTO.save("phone.jpg", exif=exif(entry))
    assert_shows("phone.jpg", PHOTO)


@pytest.mark.parametrize("tags", [exif((274, 5, 1, b"6")), b"Exif\0\0no header"], ids=["tag", "header"])
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_an_unreadable_orientation_is_named(tags):
    PHOTO.save("phone.png", exif=tags)
    with pytest.raises(CommandError, match=r"phone\.png as an image: its EXIF data is damaged"):
        read_image(Path("phone.png"))


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("allocate", "arguments", "owner", "name"),
    [
        (lambda: torch.empty(2**60), "train", loop, "create_optimizer_v2"),
        (lambda: torch.empty(2**60), "convert --recipe FRPC", _recipes, "calibrate"),
        (lambda: np.empty(2**58), "audit --angles 4 --most 1", command, "render_report"),
        (lambda: bytearray(2**60), "audit", _images, "in_8_bits"),
        (raising(torch.OutOfMemoryError("CUDA out of memory.")), "train", _train, "check_runs"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), "train", loop, "loader"),
    ],
)
def test_a_failed_allocation_gives_one_line(tmp_path, monkeypatch, allocate, arguments, owner, name):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: allocate())
    refuses("Out of memory", *arguments.split(), "model", "--data", "data", "--out", "out", leaving=tmp_path)


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(_convert, "check_runs", lambda *args: {}["key"])
    assert isinstance(run("convert", "model", "--out", "out").exception, KeyError)
