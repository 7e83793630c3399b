"""What the commands replace, remove and leave at `--out`."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from matplotlib.figure import Figure
from onnxscript import ir

from anyangle_cli import _train
from anyangle_cli._files import Swap
from anyangle_cli._models.base import Model
from anyangle_cli._output import Output
from anyangle_cli._training.loop import Trainer
from cli_support import colour_folder, contents, killed, refuses, run, same_weights, saved_model, succeeds

COMMANDS = {
    "train": "train model --data data --out out --epochs 1 --batch-size 6",
    "convert": "convert model --out out",
    "audit": "audit out --data data --out out --angles 4 --most 1",
    "export": "export out",
}
TRAIN, CONVERT, AUDIT, EXPORT = (command.split() for command in COMMANDS.values())
MODEL = {"config.json", "model.safetensors"}
TRAINED = MODEL | {"curves.png", "history.json"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """`out` holds a trained model with its export and its audit, and `unfinished` a run that was killed."""
    with contextlib.chdir(root := tmp_path_factory.mktemp("results")), pytest.MonkeyPatch.context() as patch:
        colour_folder(root / "data", each=2)
        saved_model("model", ["a", "b", "c"])
        for arguments in (TRAIN, EXPORT, AUDIT):
            succeeds(*arguments)
        killed(patch, Model, "save", 1, *TRAIN, "--out", "unfinished")
    return root


@pytest.fixture(autouse=True)
def _workplace(results, tmp_path, monkeypatch):
    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def names(folder="out"):
    return {path.name for path in Path(folder).iterdir()}


def test_a_checkpoint_is_no_leave_to_replace_a_model(tmp_path):
    shutil.copy("unfinished/checkpoint.pt", "out")
    refuses("config.json exists already", *TRAIN, leaving=tmp_path)


def test_an_unfinished_run_is_a_result_too(tmp_path):
    refuses("checkpoint.pt exists already", *CONVERT, "--out", "unfinished", leaving=tmp_path)
    succeeds(*CONVERT, "--out", "unfinished", "--overwrite")
    assert names("unfinished") == MODEL


@pytest.mark.parametrize(("arguments", "left"), [(TRAIN, TRAINED), (CONVERT, MODEL)])
def test_what_described_the_earlier_model_goes_with_it(arguments, left):
    Path("out/notes.txt").write_text("mine")
    shutil.copy("out/model.onnx", "out/first.onnx")
    result = run(*arguments, "--overwrite")
    assert result.exit_code == 0
    assert "model.onnx, report.html, audit.json" in result.stderr
    assert names() == left | {"notes.txt", "first.onnx"}


def test_an_audit_of_other_models_stays():
    succeeds("audit", "model", "--data", "data", "--no-labels", "--out", "out", "--angles", 4, "--overwrite")
    succeeds(*CONVERT, "--overwrite")
    assert names() == MODEL | {"audit.json", "report.html"}


def others_onnx(path):
    model = ir.load("out/model.onnx")
    model.metadata_props.clear()
    ir.save(model, path)


FOREIGN = [
    ("checkpoint.pt", lambda path: path.write_text("a week of training"), "train"),
    ("checkpoint.pt", lambda path: torch.save({"model": {}, "epoch": 3}, path), "train"),
    ("checkpoint.pt", lambda path: torch.save({"run": Path("an object")}, path), "train"),
    ("checkpoint.pt", lambda path: path.write_bytes(Path("unfinished/checkpoint.pt").read_bytes()[:999]), "train"),
    ("history.json", lambda path: path.write_text(json.dumps([{"epoch": 1, "loss": 2}])), "train"),
    ("curves.png", lambda path: Figure().savefig(path), "train"),
    ("config.json", lambda path: path.write_text('{"model_type": "vit"}'), "convert"),
    ("model.onnx", others_onnx, "export"),
    ("report.html", lambda path: path.write_text("<title>Sales</title>"), "audit"),
    ("audit.json", lambda path: path.write_text("[]"), "audit"),
]


@pytest.mark.parametrize(("name", "write", "command"), FOREIGN)
def test_another_programs_file_is_never_replaced(tmp_path, name, write, command):
    write(Path("out", name))
    refuses(f"{name} is damaged, or is another program's", *COMMANDS[command].split(), "--overwrite", leaving=tmp_path)


def test_another_programs_files_are_never_removed():
    Path("mixed").mkdir()
    for name, write, _ in FOREIGN:
        if name != "config.json":
            write(Path("mixed", name))
    before = contents(Path("mixed"))
    for _ in range(2):
        succeeds(*CONVERT, "--out", "mixed", "--overwrite")
    assert before.items() < contents(Path("mixed")).items()


def test_a_model_with_pickled_weights_keeps_its_config(tmp_path):
    Path("out/model.safetensors").rename("out/pytorch_model.bin")
    refuses("another program's", *CONVERT, "--overwrite", leaving=tmp_path)


def test_the_earlier_model_stays_whole_until_the_new_one_is_saved(tmp_path, monkeypatch):
    before, arguments = contents(Path("out")), (*TRAIN, "--epochs", 2, "--overwrite")
    killed(monkeypatch, Trainer, "_step", 2, *arguments)
    assert before.items() < contents(Path("out")).items()
    killed(monkeypatch, _train, "save_curves", 1, *arguments)
    assert before.items() < contents(Path("out")).items()
    assert "Resuming at step 2 of 2" in succeeds(*arguments)
    assert names() == TRAINED
    assert len(json.loads(Path("out/history.json").read_bytes())) == 2


def test_a_model_that_arrives_during_training_is_not_replaced(monkeypatch):
    train = Trainer.train

    def with_an_arrival(trainer):
        shutil.copytree("model", "new")
        return train(trainer)

    monkeypatch.setattr(Trainer, "train", with_an_arrival)
    assert "exists already" in run(*TRAIN, "--out", "new").stderr
    assert same_weights(Path("new"), Path("model"))
    assert names("new") == MODEL | {"checkpoint.pt"}


@pytest.mark.parametrize("out", ["out", "new/deeper"])
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, out):
    def half(model, folder):
        (folder / "model.safetensors").write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Model, "save", half)
    refuses("No space left", *CONVERT, "--out", out, "--overwrite", leaving=tmp_path)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_stops_at_any_move_is_undone(monkeypatch, is_killed):
    output, before, rename = Output.of_conversion(Path("out"), True), contents(Path("out")), Path.rename

    def save(stop):
        moves = itertools.count()

        def failing(source, target):
            if next(moves) == stop:
                raise PermissionError
            return rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", failing)
            if is_killed:  # Nothing cleans up after a kill.
                patch.setattr(Swap, "clear", lambda swap: None)
            with output.saving() as staging:
                shutil.copytree("model", staging, dirs_exist_ok=True)

    for stop in range(len(before) + len(MODEL)):
        with pytest.raises(PermissionError):
            save(stop)
        if is_killed:
            assert Path("out/config.json").exists() == (stop == 0)
            output.check()
        assert contents(Path("out")) == before
    save(None)
    assert same_weights(Path("out"), Path("model"))
