"""`anyangle convert` and `anyangle export`."""

import json

import onnxruntime
import pytest
import torch

from anyangle import FME, FRPC, Route, SDropout, describe, recorded_recipes
from anyangle_cli import _export
from anyangle_cli._arguments import parse_recipe
from cli_support import SIDE, colour_folder, refuses, reopened, saved_model, succeeds

NAMES = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colour_folder(tmp_path / "data", each=6)
    saved_model("model", NAMES)


def assert_invariant(model):
    images = torch.randn(2, 3, SIDE, SIDE)
    torch.testing.assert_close(model(images.rot90(1, (2, 3))), model(images))


@pytest.mark.parametrize(
    ("text", "recipe"),
    [
        ("FME", FME()),
        ("FME(views=c4+flip, reduce='mean', through=blocks.a)", FME("c4+flip", "mean", "blocks.a")),
        (" FRPC(rotate=.5, layers=['layer4.*'])", FRPC(0.5, layers="layer4.*")),
        ("SDropout(p=0.2, layers=None)", SDropout(0.2)),
    ],
)
def test_recipes_as_text(text, recipe):
    assert parse_recipe(text) == recipe


def test_the_default_is_invariant_and_keeps_the_names():
    assert "Invariant" in succeeds("convert", "model", "--out", "out", "--size", 40)
    model = reopened("out")
    assert_invariant(model)
    assert model.pretrained_cfg["label_names"] == NAMES
    assert tuple(model.pretrained_cfg["input_size"]) == (3, 40, 40)


def test_calibration_changes_only_the_statistics_and_recipes_add_up():
    succeeds("convert", "model", "--out", "pooled", "--recipe", "FRPC", "--data", "data")
    succeeds("convert", "pooled", "--out", "both")
    plain, both = reopened("model").state_dict(), reopened("both").state_dict()
    assert recorded_recipes(both) == (FME(), FRPC())
    changed = {key.rpartition(".")[2] for key in plain if not torch.equal(plain[key], both[key])}
    assert changed - {"num_batches_tracked"} == {"running_mean", "running_var"}


def test_a_router_is_fitted_and_exported(tmp_path):
    colour_folder(tmp_path / "more", each=14)
    succeeds("convert", "model", "--out", "out", "--recipe", "Route", "--data", "more")
    model = reopened("out")
    assert recorded_recipes(model.state_dict()) == (Route(),)
    assert "held-out" in describe(model)
    assert_invariant(model)
    said = succeeds("export", "out", "--data", "more")
    assert ("batch sizes 1 and 31" in said, "noise" in said) == (True, False)


def test_agreement_works_at_once_and_is_tuned_on_data(tmp_path):
    assert "not calibrated" in succeeds("convert", "model", "--out", "out", "--recipe", "Route(by=agreement)")
    colour_folder(tmp_path / "more", each=14)
    assert "threshold" in succeeds(
        "convert", "out", "--out", "tuned", "--recipe", "Route(by=agreement)", "--data", "more"
    )
    assert_invariant(reopened("tuned"))


def test_export(tmp_path):
    succeeds("convert", "model", "--out", "out", "--recipe", "FME", "--recipe", "FRPC")
    assert "onnxruntime" in succeeds("export", "out")
    session = onnxruntime.InferenceSession("out/model.onnx")
    images = torch.randn(5, 3, SIDE, SIDE)
    logits = session.run(["logits"], {"images": images.rot90(1, (2, 3)).numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), reopened("out")(images))
    assert json.loads(session.get_modelmeta().custom_metadata_map["label_names"]) == NAMES
    assert b".py" not in (tmp_path / "out/model.onnx").read_bytes()
    refuses("exists already", "export", "out", leaving=tmp_path)


def test_an_export_that_differs_is_not_saved(tmp_path, monkeypatch):
    class Skewed(onnxruntime.InferenceSession):
        def run(self, *arguments):
            return [1.01 * super().run(*arguments)[0]]

    monkeypatch.setattr(_export.onnxruntime, "InferenceSession", Skewed)
    (tmp_path / "kept.onnx").write_text("earlier")
    refuses("was not saved", "export", "model", "--out", "kept.onnx", "--overwrite", leaving=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert model --out out --recipe fme", "Unknown recipe 'fme'"),
        ("convert model --out out --recipe FME(view=c4)", "Did you mean 'views'"),
        ("convert model --out out --recipe FME('c4')", "write it as"),
        ("convert model --out out --recipe FME(views=open('run','w'))", "Unknown view"),
        ("convert model --out out --recipe FME(through=layer9)", "no module"),
        ("convert model --out out --recipe Route", "Route needs --data"),
        ("convert model --out out --recipe Route --data data", "Cannot calibrate"),
        ("convert model --out out --model-option width", "KEY=VALUE"),
        ("convert model --out model --overwrite", "the model itself"),
        ("convert resnet18 --out model", "exists already"),
        ("export model --out model/config.json --overwrite", ".onnx file"),
        ("export nothing", "Unknown model"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, arguments, message):
    refuses(message, *arguments.split(), leaving=tmp_path)
