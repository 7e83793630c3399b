"""The experiments in benchmarks/papers, on a few made-up images."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from accelerate.state import AcceleratorState
from PIL import Image
from scipy import ndimage
from torch import nn

from anyangle_cli._training.settings import Settings
from cli_support import colour_folder

PAPERS = Path(__file__).parents[2] / "benchmarks/papers"
CONFIGS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(PAPERS.glob("configs/*.yaml"))}


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(PAPERS)
    yield importlib.import_module
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def run(module, monkeypatch, tmp_path, capsys):
    def run(name, protocol, data, *seeds):
        config = CONFIGS[name] | {"protocols": {"tiny": protocol}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        arguments = [tmp_path / "config.yaml", "tiny", "--data", data, "--out", tmp_path / "out", "--seeds", *seeds]
        monkeypatch.setattr(sys, "argv", ["run.py", *map(str, arguments)])
        module("run").main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def folders(tmp_path):
    for split in ("train", "test"):
        colour_folder(tmp_path / "data" / split, each=2)
    return tmp_path / "data"


def shortened(name, **changes):
    protocol = CONFIGS[name]["protocols"]["reduced"]
    return protocol | {"precision": "fp32", "training": protocol["training"] | {"epochs": 1}, **changes}


def top1(path):
    return json.loads(path.read_text())["top1"]


@pytest.mark.parametrize(
    ("name", "millions"), [("resnet18", 11.17), ("mobilenetv2", 2.24), ("wide_resnet", 36.48), ("resnet50", 23.53)]
)
def test_the_full_protocols_have_the_usual_networks_and_the_papers_training(module, name, millions):
    protocol = CONFIGS[name]["protocols"]["full"]
    with torch.device("meta"):
        model = module("steps").build(protocol["network"] | {"pretrained": False}, 10, seed=0)
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)
    assert Settings(**protocol["training"]) == Settings(200, 128, "momentum", 0.1, 1e-4, 0, 5e-4, 0)


@pytest.mark.parametrize(
    ("name", "changes", "paper"),
    [
        ("resnet18", {"transforms": ["A"]}, 94.66),
        ("mobilenetv2", {"transforms": ["C"], "images": {"side": 32, "in_memory": False}}, 74.41),
        ("wide_resnet", {}, 93.59),
        ("resnet50", {"transforms": ["B"], "reductions": ["max"]}, 75.98),
    ],
)
def test_the_ensemble_experiments(run, folders, tmp_path, name, changes, paper):
    protocol = shortened(name, **changes)
    printed = run(name, protocol, folders, 0)
    result = top1(tmp_path / "out" / protocol["transforms"][0] / "seed0/fme.max.json")
    assert f"| fme.max | {paper} | {100 * result:.1f} |" in printed
    again = run(name, protocol, folders, 0)
    assert ("'epoch'" in printed, "'epoch'" in again) == (True, False)
    with pytest.raises(SystemExit, match="another protocol"):
        run(name, protocol | {"transforms": []}, folders, 0)


def test_zeiler_fergus(run, folders, tmp_path):
    printed = run("zfnet", shortened("zfnet", variants=["zfnet_ps", "zfnet_psrf"]), folders, 0)
    assert f"| `zfnet_psrf` | 1 | 35.97 | {100 - 100 * top1(tmp_path / 'out/seed0/zfnet_psrf.json'):.1f} |" in printed
    assert len(json.loads((tmp_path / "out/seed0/zfnet_ps.audit.json").read_text())["accuracy"]["turned"]) == 64
    assert (tmp_path / "out/zfnet.png").exists()


@pytest.mark.parametrize("protocol", CONFIGS["mnist_rot"]["protocols"])
def test_mnist_scores_only_digits_that_it_never_trained_on(run, module, monkeypatch, tmp_path, protocol):
    digits = np.random.default_rng(0).integers(0, 255, (10, 28, 28), np.uint8)
    np.savez(tmp_path / "mnist.npz", x_train=digits[:7], y_train=range(7), x_test=digits[7:], y_test=range(7, 10))
    tiny = json.loads(json.dumps(CONFIGS["mnist_rot"]["protocols"][protocol]))
    tiny |= {"precision": "fp32", "digits": {"train": 6, "test": 4}} | (
        {"validation": 2} if "validation" in tiny else {}
    )
    for candidate in tiny["candidates"].values():
        candidate["training"]["epochs"] = 1
    experiment, used = module("mnist_rot"), {"train": set(), "test": set()}
    train, scores = experiment.Steps.train, experiment.scores

    def watched_train(self, name, model, examples, settings):
        used["train"].update(examples.labels.tolist())
        return train(self, name, model, examples, settings)

    def watched_scores(model, images, labels):
        used["test"].update(labels.tolist())
        assert not model.training
        return scores(model, images, labels)

    monkeypatch.setattr(experiment.Steps, "train", watched_train)
    monkeypatch.setattr(experiment, "scores", watched_scores)
    run("mnist_rot", tiny, tmp_path / "mnist.npz", 0)
    order = module("digits").rotated_mnist(tmp_path / "mnist.npz", 10)[1].tolist()
    shown, scored = (order[:4], order[4:6]) if "validation" in tiny else (order[:6], order[6:])
    assert used == {"train": set(shown), "test": set(scored)}


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_views_at_test_time(module, reduce):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 5)), torch.randn(3, 3, 4, 4)
    each = torch.stack([model(images.rot90(turns, (2, 3))).softmax(1) for turns in range(4)])
    expected = each.amax(0) if reduce == "max" else each.mean(0)
    torch.testing.assert_close(module("ensemble").WithViews(model, reduce)(images).exp(), expected)


def test_ten_views(module):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 5)), torch.randn(3, 3, 6, 6)
    crops = [images[..., y : y + 4, x : x + 4] for y, x in ((0, 0), (0, 2), (2, 0), (2, 2), (1, 1))]
    expected = sum(model(view).softmax(1) for crop in crops for view in (crop, crop.flip(3))) / 10
    torch.testing.assert_close(module("zeiler_fergus").TenViews(model, 4)(images).exp(), expected)


@pytest.mark.parametrize(("centred", "distance"), [(False, 5), (True, 0)])
def test_digits_turn_about_the_middle_or_their_own_centre(module, tmp_path, centred, distance):
    digits = np.zeros((20, 28, 28), np.uint8)
    digits[:, 15:19, 16:20] = 255
    np.savez(tmp_path / "mnist.npz", x_train=digits, y_train=range(20), x_test=digits, y_test=range(20))
    images = module("digits").rotated_mnist(tmp_path / "mnist.npz", 30, centred)[0]
    centres = np.array([ndimage.center_of_mass(image[0].numpy()) for image in images]) - 13.5
    assert np.hypot(*centres.T) == pytest.approx(distance, abs=0.1)


def test_a_bend_leaves_the_centre_of_mass_where_it_was(module):
    torch.manual_seed(0)
    images = torch.zeros(30, 1, 28, 28)
    images[..., 10:19, 11:20] = 1
    changed = module("digits").Digits(images, torch.zeros(30), bend=0.7).load(range(30))[0]
    centres = np.array([ndimage.center_of_mass(image[0].numpy()) for image in changed]) - 13.5
    assert np.hypot(*centres.T) == pytest.approx(np.hypot(0.5, 1.5), abs=0.05)
    assert changed.sum((1, 2, 3)).std() > 3
    assert np.ptp(np.arctan2(*centres.T)) > 5


def test_swaps_count_sixes_and_nines_alone(module):
    labels, answers = torch.tensor([[6, 9, 6, 9, 7, 6, 1, 1], [9, 6, 6, 9, 9, 8, 1, 1]])
    found = module("mnist_rot").scores(nn.PReLU(), torch.eye(10)[answers], labels)
    assert (found["top1"], found["swaps"]) == (4 / 8, 2 / 8)


def test_each_method_trains_and_is_tested(run, tmp_path):
    colour_folder(tmp_path / "data", each=10)
    protocol = CONFIGS["aerial"]["protocols"]["few"] | {
        "rates": [0.001],
        "network": {"model_name": "test_resnet"},
        "augmentation": {"side": 32},
        "training": {"batch_size": 2},
        "sizes": [{"shots": 2, "steps": 4, "rows": CONFIGS["aerial"]["protocols"]["few"]["sizes"][0]["rows"]}],
    }
    rows = [line.split(" | ") for line in run("aerial", protocol, tmp_path / "data", 0).splitlines() if "× |" in line]
    assert len(rows) == 16
    exact = [row for row in rows if row[1] != "as trained" or "FME" in row[0] or "content" in row[0]]
    assert len(exact) == 13
    assert all(upright == turned for _, _, _, _, _, upright, turned, *_ in exact)


def test_a_methods_rate_is_chosen_on_the_first_seeds_validation_images(module, tmp_path):
    scores = {"seed0/5/a/1.0.validation": 0.6, "seed0/5/a/2.0.validation": 0.5, "seed0/5/a/2.0.any": 0.9}
    scores |= {"seed0/5/a/1.1.validation": 0.6, "seed0/5/a/2.1.validation": 0.7, "seed1/5/a/2.0.validation": 0.9}
    for name, score in scores.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.json").write_text(json.dumps({"top1": score}))
    protocol = {"rates": [2, 1], "methods": {"a": {"tests": ["as trained", "ttach"]}}}
    assert module("methods").best_rates(protocol, {"shots": 5}, "a", tmp_path) == [1, 2]


def test_the_methods_never_train_on_what_they_are_scored_on(module):
    labels = torch.arange(200) // 50
    parts, other = (module("little_data").split(labels, 10, seed) for seed in (0, 1))
    assert labels[parts["train"]].bincount().tolist() == [10] * 4
    assert len({*parts["train"], *parts["validation"], *parts["test"]}) == 40 + 40 + 60
    assert (other["test"] == parts["test"], other["train"] == parts["train"]) == (True, False)


def test_the_methods_on_masks(run, tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        for number in range(10):
            pixels = np.random.default_rng(number).integers(256, size=(40, 40), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / folder / f"{number}.png")
    protocol = CONFIGS["membranes"]["protocols"]["reduced"] | {
        **{"side": 40, "training_crop": 32, "test_crop": 32, "training": {"batch_size": 2}},
        "network": {"encoder_name": "tu-test_resnet", "encoder_weights": None, "decoder_channels": [4] * 5},
        "sizes": [{"shots": 7, "steps": 2, "rows": ["plain"]}],
    }
    run("membranes", protocol, tmp_path, 0)
    plain, by_ttach, ours = (
        {
            key: json.loads((tmp_path / f"out/seed0/7/plain/0.001.{form}.{key}.json").read_text())["loss"]
            for key in ("upright", "quarters")
        }
        for form in range(3)
    )
    assert plain["upright"] != pytest.approx(plain["quarters"], abs=1e-6)
    assert [ours["upright"], ours["quarters"]] == pytest.approx([by_ttach["upright"]] * 2, abs=1e-6)
