"""Small folders and models for the command's tests."""

import csv
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.models._hub import save_for_hf
from typer.testing import CliRunner

from anyangle_cli._app import app

SIDE = 32
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], env={"COLUMNS": "200"})


def succeeds(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def does(line):
    return succeeds(*line.split())


def refuses(message, *arguments, leaving):
    """With one line, and no change to any file in `leaving`."""
    before = contents(leaving)
    result = run(*arguments)
    assert isinstance(result.exception, SystemExit), result.exception
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert contents(leaving) == before


class Killed(BaseException):
    pass


def killed(monkeypatch, owner, name, call, *arguments):
    """Run the command up to that call of a function."""
    real, calls = getattr(owner, name), iter(range(1, 1000))

    def dying(*args, **kwargs):
        if next(calls) == call:
            raise Killed
        return real(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        with pytest.raises(Killed):
            succeeds(*arguments)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def colour_folder(root, each=6, classes=COLOURS):
    """Noisy images of one colour for each class."""
    generator = np.random.default_rng(0)
    for name, colour in classes.items():
        (root / name).mkdir(parents=True)
        for number in range(each):
            pixels = np.clip(generator.normal(colour, 40, (SIDE + 4, SIDE + 8, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def saved_model(folder, label_names, architecture="test_resnet", change=lambda model: None):
    torch.manual_seed(0)
    overlay = {"input_size": (3, SIDE, SIDE), "test_input_size": None}
    model = timm.create_model(architecture, num_classes=len(label_names), pretrained_cfg_overlay=overlay)
    with torch.no_grad():
        change(model)
    save_for_hf(model, folder, {"label_names": label_names}, safe_serialization=True)
    return folder


def table(folder):
    """The rows of the predictions, by their files."""
    with open(f"{folder}/predictions.csv", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return {row["file"]: row for row in csv.DictReader(file)}


def launch(launcher, *arguments):
    command = [sys.executable, "-m", *launcher.split(), "-m", "anyangle_cli", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})


def reopened(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def same_weights(one, other):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (one, other))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
