import json
import re
import shutil
import unicodedata
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from anyangle import Audit, audit
from anyangle._audit.result import Cost, Curve
from anyangle_cli._audit import command
from anyangle_cli._audit.advice import recommend
from anyangle_cli._audit.findings import Finding
from anyangle_cli._examples import FileExamples
from anyangle_cli._folders import scan
from anyangle_cli._images import read_image
from anyangle_cli._labels import read_class_map
from anyangle_cli._models.timm import data_config
from cli_support import COLOURS, colour_folder, refuses, reopened, run, saved_model, succeeds


def always_first(model):
    model.fc.bias[0] = 100


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    """The model always says red, which is its first label and the last folder."""
    monkeypatch.chdir(tmp_path)
    colour_folder(tmp_path / "data", each=2)
    saved_model("model", ["red", "green", "blue"], change=always_first)


def audited(*arguments, data="data"):
    output = succeeds("audit", *arguments, "--data", data, "--out", "out", "--angles", 8, "--overwrite")
    return json.loads(Path("out/audit.json").read_bytes()), output


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.addresses = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_pretrained_models_on_wordnet_folders(tmp_path):
    for wordnet_id, photo in (("n07920052", skimage.data.coffee()), ("n02124075", skimage.data.chelsea())):
        (tmp_path / "photos" / wordnet_id).mkdir(parents=True)
        Image.fromarray(photo).save(tmp_path / "photos" / wordnet_id / "photo.JPG", "JPEG")
    found, output = audited("resnet18", "resnet18_fme", data="photos")
    plain, ours = found["models"]
    assert {image["label"] for image in ours["worst"]} == {"espresso", "Egyptian cat"}
    assert plain["accuracy"]["upright"] >= 0.5
    assert (plain["first_inequivariant_layer"], ours["is_invariant"]) == ("conv1", True)
    assert ours["agreement"]["turned"][::2] == [1, 1, 1, 1]
    assert ours["cost"]["flops"] == pytest.approx(4 * plain["cost"]["flops"], rel=0.01)
    assert re.search(r"equivariance lost at\W+conv1\W+nowhere", output)
    assert output.endswith("\n".join(found["recommendation"]) + "\n")
    page = Page(tmp_path / "out/report.html")
    assert len(page.addresses) == 2 + 2 * 2
    assert all(address.startswith("data:image/") for address in page.addresses)


def test_each_worst_image_has_its_own_curve_for_every_model(tmp_path, monkeypatch):
    folder, names, shown = scan(colour_folder(tmp_path / "more", each=7)), ["test_resnet", "test_convnext"], []
    for name in names:
        saved_model(name, sorted(COLOURS), name)
    monkeypatch.setattr(command, "render_report", lambda data, findings, worst, advice: shown.extend(worst) or "")
    found = audited(*names, data="more")[0]["models"]
    files, labels = [example.file for example in shown], folder.labels({"blue": 0, "green": 1, "red": 2})
    assert len(set(files)) == 8
    for place, name in enumerate(names):
        assert found[place]["worst"][0]["file"] in files
        assert set(files) - {image["file"] for image in found[place]["worst"]}
        examples = FileExamples.of(folder.root, folder.files, labels, data_config(model := reopened(name)))
        for example in shown:
            (alone,) = audit(model, [examples.load([folder.files.index(example.file)])], 8).worst
            assert example.curves[place].probabilities == pytest.approx(alone.probabilities, abs=1e-6)


def test_classes_go_by_saved_names_and_not_by_order(tmp_path):
    shutil.rmtree("data/green")
    (tmp_path / "data/blue/0.png").unlink()
    assert audited("model")[0]["models"][0]["accuracy"]["upright"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("map.json", json.dumps({"grün": "green", "rot": 0}).encode()),
        ("map.JSON", json.dumps({"grün": 1, "rot": "red"}, ensure_ascii=False).encode("utf-8-sig")),
        ("map.txt", "rot \r\ngrün\r\n\r\n".encode("utf-8-sig")),
    ],
)
def test_class_maps(tmp_path, file, content):
    colour_folder(tmp_path / "german", 1, {unicodedata.normalize("NFD", "grün"): COLOURS["green"]})
    colour_folder(tmp_path / "german", 3, {"rot": COLOURS["red"]})
    (tmp_path / file).write_bytes(content)
    assert audited("model", "--class-map", file, data="german")[0]["models"][0]["accuracy"]["upright"] == 0.75


def upright_accuracies(*arguments):
    result = run("audit", *arguments, "--data", "data", "--out", "out", "--angles", 4, "--class-map", "map.json")
    assert result.exit_code == 0, result.output
    found = json.loads(Path("out/audit.json").read_bytes())["models"]
    return [model["accuracy"]["upright"] for model in found], result.stderr


@pytest.mark.parametrize(
    ("class_map", "sixths"),
    [({"blue": "red"}, 4), ({"red": "blue"}, 0), ({"red": 0, "green": 0, "blue": 0}, 6)],
)
def test_a_class_map_comes_before_the_models_own_names(class_map, sixths):
    Path("map.json").write_text(json.dumps(class_map))
    assert upright_accuracies("model") == ([pytest.approx(sixths / 6)], "")


def test_a_class_map_for_one_model_spares_another_and_says_so():
    saved_model("foreign", ["x", "y", "z"], change=always_first)
    Path("map.json").write_text('{"red": 0, "green": 0, "blue": 1}')
    accuracies, said = upright_accuracies("foreign", "model")
    assert accuracies == pytest.approx([4 / 6, 2 / 6])
    assert "model has a label for every class folder, so --class-map applies only to the other" in said


def test_unused_entries_of_a_class_map_are_named():
    Path("map.json").write_text('{"red": 0, "Blue": 0}')
    assert "name no class folder: 'Blue'" in upright_accuracies("model")[1]


@pytest.mark.parametrize("command", ["audit", "train"])
@pytest.mark.parametrize("content", ["", "cat\ndog"])
def test_a_class_map_of_other_folders_is_refused(tmp_path, command, content):
    Path("map.txt").write_text(content)
    arguments = "model --data data --out out --class-map map.txt"
    refuses("names none of the class folders", command, *arguments.split(), leaving=tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("map.txt", "a\n\nb", "line 2 is blank"),
        ("map.txt", "a\nb\na", "'a' twice"),
        ("map.json", '{"a": 1, "a": 2}', "'a' twice"),
        ("map.json", '["a"]', "one object"),
        ("map.json", '{"a": 1.5}', "sends 'a' to 1.5"),
    ],
)
def test_unclear_class_maps(tmp_path, file, content, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(Exception, match=message):
        read_class_map(tmp_path / file)


@pytest.mark.parametrize("arguments", [("--data", "data/red"), ("--data", "data", "--no-labels")])
def test_without_labels(tmp_path, arguments):
    output = succeeds("audit", "model", "--out", "out", "--angles", 4, "--most", 2, *arguments)
    (found,) = json.loads((tmp_path / "out/audit.json").read_text())["models"]
    assert (found["images"], found["accuracy"], found["agreement"]["mean"]) == (2, None, 1)
    assert "accuracy" not in output


def test_names_stay_text(tmp_path):
    name = '<script>alert(1)<b x="$\\frac{$"> [red] é猫 {{7*7}}'
    colour_folder(tmp_path / name, 1, {name: COLOURS["red"]})
    (tmp_path / name / name / "0.png").rename(tmp_path / name / name / '" onerror="alert(1)\x1b.PNG')
    saved_model(name + " model", [name, "other"])
    _, output = audited(name + " model", data=name)
    page = Page(tmp_path / "out/report.html")
    assert not page.tags & {"script", "b", "onerror", "x"}
    assert f'{name}/" onerror="alert(1)\\x1b.PNG' in page.text
    assert f"where it says {name}" in page.text or "where it says other" in page.text
    assert name in output


def test_a_folder_as_people_keep_it(tmp_path):
    clean = audited("model")[0]["models"][0]
    for junk in (".DS_Store", "Thumbs.db", "red/._0.png", "__MACOSX/red/0.png", ".cache/0.png", "notes/read me.txt"):
        (tmp_path / "data" / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / junk).write_text("no image")
    (tmp_path / "data/red/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/red/0.png").rename(tmp_path / "data/red/0 é猫.PNG")
    with Image.open("data/blue/0.png") as image:
        image.convert("CMYK").save("data/blue/0.TIFF")
    (tmp_path / "data/blue/0.png").unlink()
    assert scan(tmp_path / "data").classes() == ["blue", "green", "red"]
    kept = audited("model")[0]["models"][0]
    assert (kept["images"], kept["largest_change"]) == (6, clean["largest_change"])


def test_large_and_thin_photos_are_read_small(tmp_path):
    Image.fromarray(skimage.data.coffee()).resize((2400, 1600)).save("large.jpg", quality=95)
    Image.new("L", (2, 60_000), 7).save("thin.png")
    config = {"input_size": (3, 64, 64), "mean": (0, 0, 0), "std": (1, 1, 1)}
    examples = FileExamples.of(tmp_path, ["large.jpg", "thin.png"], None, config)
    assert [examples.picture(index).size for index in (0, 1)] == [(300, 200), (2, 40)]
    large, thin = examples.load([0, 1])[0]
    assert (large - examples.preprocess(read_image(tmp_path / "large.jpg"))).abs().mean() < 0.005
    assert torch.allclose(thin, torch.tensor(7 / 255))


def test_sixteen_bits_in_colour(tmp_path):
    import tifffile

    pixels = skimage.data.coffee()[:40, :50]
    tifffile.imwrite("deep.tif", pixels.astype(np.uint16) * 257, photometric="rgb")
    assert np.array_equal(read_image(tmp_path / "deep.tif"), pixels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet81 --data data", "Unknown model resnet81"),
        ("data --data data", "data is no saved model"),
        ("broken --data data", "Cannot open the model broken"),
        ("pickled --data data", "Cannot open the model pickled"),
        ("zfnet --data data", "No pretrained weights"),
        ("resnet18 --data data", "no label for the class 'blue'"),
        ("resnet18 --data data --class-map map.json", "lacks 'green'"),
        ("model --data cut --class-map nowhere.txt", "Cannot read the class map"),
        ("model --data nowhere", "not a folder"),
        ("model --data empty", "holds no images"),
        ("model --data cut", "cut/red/0.png as an image"),
        ("model --data huge", "huge/0.png as an image"),
        ("model --data loose", "beside the class folders"),
        ("model --data splits", "holds splits"),
        ("model --data data --angles 30", "multiple of 4"),
        ("model " * 9 + "--data data", "at most 8"),
        ("model --data data --out earlier", "exists already"),
        ("model --data data --out map.json", "Cannot write"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, arguments, message):
    for folder in ("empty", "earlier", "huge"):
        (tmp_path / folder).mkdir()
    for copy, source in {"cut": "data", "loose": "data", "splits/train": "data", "splits/test": "data"}.items():
        shutil.copytree(source, copy)
    for copy in ("broken", "pickled"):
        shutil.copytree("model", copy)
    (tmp_path / "broken/model.safetensors").write_text("half")
    (tmp_path / "pickled/model.safetensors").unlink()
    torch.save({"fc.weight": MakesAFile()}, "pickled/pytorch_model.bin")
    (tmp_path / "earlier/report.html").write_text("<title>Rotation audit of data</title>")
    (tmp_path / "map.json").write_text('{"red": 1, "blue": 2}')
    (tmp_path / "cut/red/0.png").write_bytes((tmp_path / "data/red/0.png").read_bytes()[:900])
    shutil.copy("data/red/0.png", "loose")
    if "huge" in arguments:
        Image.new("1", (10_000, 10_000)).save("huge/0.png")
    refuses(message, "audit", "--out", "out", *arguments.split(), leaving=tmp_path)


class MakesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


def finding(name, upright, quarters, between, control=None, flops=1.0, error=0.01, agreeing=1.0):
    curve = Curve([upright, *[between, quarters] * 3, between], [upright, control or upright] * 4, error)
    agreement = Curve([1.0, *[agreeing] * 7], [1.0] * 8, error)
    found = Audit(
        [45.0 * step for step in range(8)], 500, curve, agreement, 0, upright == quarters, None, [], Cost(1, flops, 1)
    )
    return Finding(name, found, None)


@pytest.mark.parametrize(
    ("findings", "said", "unsaid"),
    [
        (
            [finding("a", 0.9, 0.5, 0.4)],
            ["loses 40.0 points at quarter", "convert a", "--recipe Route.", "train a"],
            ["use a", "Blank", "by=agreement"],
        ),
        ([finding("a", 0.9, 0.7, 0.9, error=0.25, agreeing=0.8)], ["If these images have an 'up'"], ["no 'up'"]),
        ([finding("a", 0.9, 0.895, 0.9, agreeing=0.8)], ["changes 20.0%", "no 'up'", "by=agreement"], ["train"]),
        ([finding("a", 0.9, 0.88, 0.85, error=0.05)], ["needs no change"], ["train", "convert"]),
        ([finding("a", 0.9, 0.9, 0.5)], ["loses 20.0 points to turning", "train a"], ["convert"]),
        ([finding("a", 0.9, 0.9, 0.8, control=0.8)], ["needs no change", "cost it 5.0 points"], ["train", "convert"]),
        (
            [finding("a", 0.9, 0.5, 0.4), finding("b", 0.8, 0.8, 0.7, flops=4)],
            ["use b", "75.0% beats the 50.0% of a, for 4×", "upright, a is 10.0 points"],
            ["convert"],
        ),
        (
            [finding("a", 0.81, 0.81, 0.81, flops=4), finding("b", 0.8, 0.8, 0.8)],
            ["use b", "within the sampling error", "0.25×"],
            ["use a"],
        ),
    ],
)
def test_the_recommendation_follows_the_measurements(findings, said, unsaid):
    advice = " ".join(recommend(findings))
    assert [words for words in said if words not in advice] == [], advice
    assert [words for words in unsaid if words in advice] == [], advice
