"""Labels from a CSV, as spreadsheets save it."""

import json
from pathlib import Path

import pytest

from anyangle_cli._errors import CommandError
from anyangle_cli._folders import Folder
from anyangle_cli._reading.tables import labelled
from cli_support import COLOURS, colour_folder, does, reopened, saved_model

FOLDER = Folder(Path("data"), ["1.png", "2.png", "x/café.JPG"])
LABELS = {"1.png": "forêt", "2.png": "2", "x/café.JPG": "river, lake"}
CLEAN = 'file,label\n1.png,forêt\n2.png,2\nx/café.JPG,"river, lake"\n'


def read(content, column=None, folder=FOLDER):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return labelled(folder, Path("labels.csv"), column)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16"),
        CLEAN.partition("\n")[2],
        "sep=;\nSurvey, 2026;;\n;;\n;Datei;Klasse\n;1.png; forêt \n\n;2.png;2,0\n;x\\café.jpg;river, lake\n;Total;3\n",
        "id\tnote\tClass\n1\t2\tforêt\n2\t\t2.0\ncafé\tdim\triver, lake\n",
        ',image,label\n0,C:\\set\\1.png,forêt\n1,./2.png,\'2\n2,cafe\u0301.JPG,"river, lake"\n3,1.png,forêt\n',
    ],
    ids=["clean", "Excel", "old Mac", "cp1252", "UTF-16", "no header", "a German sheet", "tabs and stems", "pandas"],
)
def test_each_form_gives_the_same_labels(content):
    assert read(content).table == LABELS


def test_a_code_page_is_named():
    assert "If 'forêt' is misspelt" in read(CLEAN.encode("cp1252")).passed_over[0]
    assert not read(CLEAN).passed_over


def test_images_without_a_label_are_named():
    folder = read("file,label\n1.png,a\n2.png,\n")
    assert (folder.files, folder.passed_over) == (
        ["1.png"],
        [f"Passed over 2 unlabelled images, such as {Path('data/2.png')}."],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "3.png,a\n", "on line 5, '3.png' is no image"),
        ("9.png,a\n1.png,b\n", "on line 1, '9.png' is no image"),
        (CLEAN + "1.png,b\n", "'forêt' on line 2, and 'b' on line 5"),
        ("file,label\n1.png,Cat\n2.png,cat\n", "Spell them alike"),
        ("file,kind,site\n1.png,a,b\n", "--label-column, with one of 'kind', 'site'"),
        ("file,label\n1.png,river, lake\n", "line 2 has more cells"),
        ("file,label\n1.png,\n", "labels is empty"),
        ("file,label\n7.jpg,a\n", "a column that names images"),
        (b"PK\3\4 a workbook", "Save the sheet as CSV"),
    ],
)
def test_what_is_unclear_is_named(content, message):
    with pytest.raises(CommandError, match=message):
        read(content)


def test_a_column_by_name_and_a_name_in_two_folders():
    assert read("file,kind,site\n1.png,a,b\n", "Site").table == {"1.png": "b"}
    with pytest.raises(CommandError, match=r"may be a/1\.png or b/1\.png"):
        read("1.png,x\n", folder=Folder(Path(), ["a/1.png", "b/1.png"]))


def test_training_and_auditing_by_a_table(tmp_path):
    colour_folder(tmp_path / "data", each=4)
    saved_model("model", ["a", "b", "c"])
    rows = [f"{name}/{number}.png;{'cold' if name == 'blue' else 'other'}" for name in COLOURS for number in range(4)]
    Path("labels.csv").write_text("\n".join(rows))
    does("train model --data data --labels labels.csv --out out --epochs 12 --lr 0.01 --batch-size 6")
    assert reopened("out").pretrained_cfg["label_names"] == ["cold", "other"]
    does("audit out --data data --labels labels.csv --out report --angles 4")
    assert json.loads(Path("report/audit.json").read_bytes())["models"][0]["accuracy"]["upright"] == 1
