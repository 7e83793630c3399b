"""`anyangle predict` on classes, and how it treats its output."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from timm.data import create_transform, resolve_model_data_config
from torch.distributed.elastic.utils.distributed import get_free_port

from anyangle import FME, convert_model
from anyangle_cli._audit import command
from anyangle_cli._predict import results
from anyangle_cli._predict.classes import ClassPredictor
from anyangle_cli._predict.names import output_stems
from cli_support import (
    COLOURS,
    colour_folder,
    contents,
    does,
    killed,
    launch,
    refuses,
    reopened,
    run,
    saved_model,
    succeeds,
    table,
)

PREDICT = ["predict", "model", "--data", "data", "--batch-size", "2"]


def sharpened(model):
    model.fc.weight *= 300


@pytest.fixture(autouse=True)
def _files(tmp_path):
    colour_folder(tmp_path / "data", each=2)
    saved_model("model", list(COLOURS), change=sharpened)


def assert_answers(out, model, names, transform=None):
    transform = transform or create_transform(**resolve_model_data_config(model))
    rows = table(out)
    assert len(rows) == 6
    for file, row in rows.items():
        with Image.open(Path("data", file)) as photo:
            output = model.eval()(transform(photo)[None])
        probability, index = getattr(output, "logits", output)[0].softmax(0).max(0)
        assert (row["label"], float(row["probability"])) == (names[index], pytest.approx(probability.item(), abs=2e-4))


def test_the_answers_are_the_models_own():
    succeeds(*PREDICT, "--out", "out")
    assert_answers("out", reopened("model"), list(COLOURS))
    assert {path.name for path in Path("out").iterdir()} == {"predictions.csv", "previews.jpg", "predict.json"}
    succeeds("predict", "model", "--data", "data/red/1.png", "--out", "one")
    assert table("one") == {"1.png": table("out")["red/1.png"] | {"file": "1.png"}}


def test_turned_files_get_the_same_row_and_a_router_gives_their_turns():
    generator = np.random.default_rng(0)
    for folder in ("upright", "turned"):
        Path(folder).mkdir()
    for number in range(41):
        pixels = generator.integers(0, 50, (45, 62, 3)) + np.linspace(14, 0, 45)[:, None, None] ** 2
        (photo := Image.fromarray(pixels.astype(np.uint8))).save(f"upright/{number}.png")
    for degrees in (0, 90, 180, 270):
        photo.rotate(degrees, expand=True).save(f"turned/{degrees}.png")
    does("predict model --data turned --out fme --recipe FME --uncertainty")
    assert len({(row["label"], row["probability"], row["uncertainty"]) for row in table("fme").values()}) == 1
    assert float(table("fme")["0.png"]["uncertainty"]) > 0
    does("predict model --data turned --out routed --recipe Route(views=d4,cost=4) --calibrate upright")
    assert [file for file, row in table("routed").items() if file != f"{row['degrees']}.png"] == []


def test_names_stay_text():
    saved_model("model", ["=1+1", "@x", "+y"])
    Path("data/red/0.png").rename('data/=cmd|"é, $\\frac{$.png')
    succeeds(*PREDICT, "--out", "out")
    assert "'=cmd|\"é, $\\frac{$.png" in table("out")
    assert all(row["label"].startswith("'") for row in table("out").values())


def test_an_unreadable_file_is_listed_and_loses_nothing(monkeypatch):
    succeeds(*PREDICT, "--out", "whole")
    good = Path("data/red/0.png").read_bytes()
    Path("data/red/0.png").write_bytes(good[:900])
    result = run(*PREDICT, "--out", "out")
    assert (result.exit_code, "red/0.png as an image" in result.stderr, len(table("out"))) == (1, True, 5)
    Path("data/red/0.png").write_bytes(good)
    assert "5 of 6 images are done" in run(*PREDICT, "--out", "out").stderr
    assert table("out") == table("whole")


def test_a_killed_run_resumes_and_notices_changes(tmp_path, monkeypatch):
    killed(monkeypatch, ClassPredictor, "_answers", 3, *PREDICT, "--out", "out")
    with next(Path("out").glob(".*/*.jsonl")).open("a") as journal:
        journal.write('{"file": "red/0.p')
    refuses("differs in its model, recipes", *PREDICT, "--out", "out", "--recipe", "FME", leaving=tmp_path)
    shutil.copy("data/red/0.png", "data/blue/0.png")
    assert "3 of 6 images are done" in run(*PREDICT, "--out", "out").stderr
    assert_answers("out", reopened("model"), list(COLOURS))


def test_an_earlier_result_stays_whole_until_the_new_one_is(tmp_path, monkeypatch):
    succeeds(*PREDICT, "--out", "out")
    refuses("exists already", *PREDICT, "--out", "out", leaving=tmp_path)
    earlier, again = contents(Path("out")), (*PREDICT, "--out", "out", "--overwrite", "--uncertainty")
    killed(monkeypatch, ClassPredictor, "_answers", 2, *again)
    assert earlier.items() <= contents(Path("out")).items()
    killed(monkeypatch, results, "write_json", 1, *again)
    killed(monkeypatch, results, "write_json", 2, *again)
    succeeds(*again)
    assert "uncertainty" in table("out")["red/0.png"]
    Path("out/predictions.csv").write_text("corrected by hand")
    refuses("was changed since", *again, leaving=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out data/out", "lies inside"),
        ("--out out --data nowhere", "does not exist"),
        ("--out out --tile 64", "--tile would be ignored"),
        ("--out out --recipe Route", "Route needs --calibrate"),
        ("--out out --device tpu", "Cannot use --device"),
        ("--out out --range 4095", "black and for white"),
        ("--out out --bands 1,5,2", "--bands picks"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, arguments, message):
    before, result = contents(tmp_path), run(*PREDICT, *arguments.split())
    assert (result.exit_code, message in result.stderr, contents(tmp_path)) == (1, True, before), result.stderr


@given(
    st.sets(
        st.sampled_from(["a.png", "a.jpg", "A.JPG", "a.jpg.png", "a.uncertainty.png", "a.png.tif/b.png", "a.tif#1"]),
        min_size=1,
    )
)
def test_no_two_inputs_share_a_name(files):
    stems = output_stems(sorted(files))
    names = [f"{stem}{kind}.png".lower() for stem in stems.values() for kind in ("", ".uncertainty")]
    assert len(set(names)) == 2 * len(files)
    assert output_stems(["x/b.JPG", "c.tif#01"]) == {"x/b.JPG": "x/b", "c.tif#01": "c#01"}


def test_two_processes_give_the_results_of_one():
    audit = ["audit", "model", "--data", "data", "--angles", "8", "--batch-size", "2"]
    launchers = [
        launch("torch.distributed.run --standalone --nproc-per-node 2", *PREDICT, "--out", "two"),
        launch(
            f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {get_free_port()}",
            *audit,
            "--out",
            "two",
        ),
    ]
    succeeds(*PREDICT, "--out", "one")
    succeeds(*audit, "--out", "one")
    assert [each.communicate()[0].count("Wrote") for each in launchers] == [1, 1]
    assert table("two") == table("one")
    one, two = (json.loads(Path(folder, "audit.json").read_bytes())["models"][0] for folder in ("one", "two"))
    for key in ("accuracy", "agreement"):
        assert two[key] == {name: pytest.approx(value) for name, value in one[key].items()}
    assert [image["file"] for image in two["worst"]] == [image["file"] for image in one["worst"]]


class MakesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


class AttributeDict(dict):
    pass


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


OWN = ["predict", "test_resnet", "--data", "data", "--size", "32", "--weights", "own.pth", "--classes", "names.txt"]


@pytest.fixture
def own():
    model = timm.create_model("test_resnet", num_classes=4, pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    with torch.no_grad():
        sharpened(model)
    Path("names.txt").write_text("w\nx\ny\nz\n")
    return model


@pytest.mark.parametrize(
    "save",
    [
        lambda state: save_file(state, "own.pth"),
        lambda state: torch.save(prefixed("module._orig_mod.", state), "own.pth"),
        lambda state: torch.save(
            {"model": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.9)}, "own.pth"
        ),
        lambda state: torch.save(
            {"state_dict": prefixed("net._orig_mod.", state), "hyper_parameters": AttributeDict(run=MakesAFile())},
            "own.pth",
        ),
    ],
    ids=["safetensors", "DDP and compiled", "a script's", "Lightning"],
)
def test_my_own_checkpoint(own, save):
    save(own.state_dict())
    succeeds(*OWN, "--out", "out")
    assert_answers("out", own, "wxyz")
    assert not Path("unpickled").exists()


def test_my_own_checkpoint_is_audited_and_converted_with_its_head(own):
    torch.save(own.state_dict(), "own.pth")
    Path("names.json").write_text(json.dumps({"red": 3, "blue": 0, "green": 1, "pink": 2}))
    given = ["test_resnet", "--size", "32", "--weights", "own.pth", "--classes", "names.json"]
    said = succeeds("audit", *given, *["--recipe", "FME", "--data", "data", "--out", "report", "--angles", "4"])
    assert "test_resnet + FME" in said
    succeeds("convert", *given, "--out", "converted")
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(reopened("converted")(images), convert_model(own.eval(), FME())(images))
    assert reopened("converted").pretrained_cfg["label_names"] == ["blue", "green", "pink", "red"]


def test_the_advised_command_opens_the_model_that_was_audited(own, monkeypatch):
    monkeypatch.setattr(command, "recommend", lambda findings: [" ".join(findings[0].source)])
    torch.save(own.state_dict(), "own.pth")
    given = "test_resnet --weights own.pth --size 32 --mean 0.4 --model-option drop_rate=0.1"
    assert given in does(f"audit {given} --data data --no-labels --out report --angles 4")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda model: {k: v for k, v in model.state_dict().items() if k != "bn1.bias"}, "lacks 'bn1.bias'"),
        (lambda model: model.state_dict() | {"extra.weight": torch.ones(1)}, "no use for 'extra.weight'"),
        (lambda model: model.state_dict() | {"bn1.bias": torch.ones(1)}, "another shape: 'bn1.bias'"),
        (lambda model: timm.create_model("test_resnet", num_classes=5).state_dict(), "names 4 classes"),
        (lambda model: {"student": model.state_dict(), "teacher": model.state_dict()}, "its keys are"),
        (lambda model: model, "Save model.state_dict()"),
        (lambda model: MakesAFile(), "Save model.state_dict()"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, own, saved, message):
    torch.save(saved(own), "own.pth")
    refuses(message, *OWN, "--out", "out", leaving=tmp_path)


def test_torchvisions_classifier_trains_and_opens_again():
    model = torchvision.models.get_model("shufflenet_v2_x0_5", num_classes=3)
    torch.save(model.state_dict(), "own.pth")
    Path("names.txt").write_text("\n".join(COLOURS))
    given = ["torchvision:shufflenet_v2_x0_5", "--weights", "own.pth", "--classes", "names.txt", "--data", "data"]
    succeeds("predict", *given, "--out", "plain")
    assert_answers("plain", model, list(COLOURS), torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms())
    succeeds("train", *given, *["--out", "tuned", "--recipe", "FME", "--size", "32", "--epochs", "1"])
    assert "nowhere" in does("audit tuned --data data --out report --angles 4")


def test_hugging_faces_classifier_trains_and_opens_again():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], id2label=dict(enumerate("wxyz"))
    )
    model, processor = (
        transformers.ResNetForImageClassification(config),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=32 / 36),
    )
    for each in (model, processor):
        each.save_pretrained("theirs")
    # The photos have the size that it resizes to, since Pillow and the processor round differently.
    does("predict hf:theirs --data data --out plain")
    assert_answers("plain", model, "wxyz", lambda photo: processor(photo, return_tensors="pt").pixel_values[0])
    does("train theirs --data data --out tuned --recipe FME --epochs 1")
    does("predict tuned --data data --out out")
    assert {row["label"] for row in table("out").values()} <= set(COLOURS)
