import copy
import json
import math
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.distributed.elastic.utils.distributed import get_free_port

from anyangle import FME, FRPC, SDropout, convert_model, recorded_recipes
from anyangle_cli import _train
from anyangle_cli._folders import Folder
from anyangle_cli._models.base import Model
from anyangle_cli._training import checkpoint
from anyangle_cli._training.augment import turned_at_random, warped
from anyangle_cli._training.batches import Share, TrainingBatches
from anyangle_cli._training.loop import Trainer, start_accelerator
from anyangle_cli._training.settings import Settings
from anyangle_cli._training.split import hold_out
from cli_support import (
    COLOURS,
    colour_folder,
    killed,
    launch,
    refuses,
    reopened,
    run,
    same_weights,
    saved_model,
    succeeds,
)
from support import turn_error

SHORT = "train model --data data --epochs 2 --batch-size 6 --val-fraction 0.25"
RANDOM = f"{SHORT} --recipe FME --recipe SDropout(p=0.3) --transform C --randaugment 5 --flip --checkpoint-seconds 0"


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colour_folder(tmp_path / "data", each=8)
    saved_model("model", ["a", "b", "c"])
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def history(folder):
    return json.loads(Path(folder, "history.json").read_text())


def scores(folder):
    return [value for epoch in history(folder) for split in ("train", "validation") for value in epoch[split].values()]


def test_it_learns_and_timm_opens_the_result(tmp_path):
    succeeds(*SHORT.split(), "--out", "out", "--epochs", 12, "--lr", 0.01, "--recipe", "FME", "--recipe", "FRPC")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "config.json",
        "curves.png",
        "history.json",
        "model.safetensors",
    }
    model = reopened("out")
    assert model.pretrained_cfg["label_names"] == list(COLOURS)
    assert recorded_recipes(model.state_dict()) == (FME(), FRPC())
    assert history("out")[-1]["validation"]["top1"] == 1
    with Image.open("out/curves.png") as curves:
        assert curves.width == 900
    succeeds("audit", "out", "--data", "data", "--out", "out", "--angles", 4)
    assert json.loads(Path("out/audit.json").read_text())["models"][0]["accuracy"]["mean"] == 1


@pytest.mark.parametrize(
    ("names", "options", "result", "is_kept"),
    [
        (["red", "blue", "green"], [], ["red", "blue", "green"], True),
        (["green", "red", "blue"], ["--class-map", "map.txt"], ["green", "red", "blue"], True),
        (["x", "y", "z"], [], ["blue", "green", "red"], False),
        (["x", "y", "z"], ["--class-map", "map.txt"], ["x", "y", "z"], True),
    ],
)
def test_a_head_is_kept_only_for_its_own_classes(names, options, result, is_kept):
    Path("map.txt").write_text("red\ngreen\nblue")
    saved_model("model", names, change=lambda model: model.fc.bias.copy_(torch.tensor([100, 0, 0])))
    for file in ("0", "1", "2", "3"):
        Path(f"data/blue/{file}.png").unlink()
    succeeds(*SHORT.split(), "--out", "out", "--epochs", 1, "--lr", 0, *options)
    model = reopened("out")
    assert (model.pretrained_cfg["label_names"], model.fc.bias[0].item() == 100) == (result, is_kept)
    if is_kept:  # It always says its first label, which red has to map to.
        assert history("out")[0]["validation"]["top1"] == pytest.approx(2 / 5)


def test_mixed_precision_from_random_weights():
    arguments = "train zfnet_fme --data data --epochs 1 --no-pretrained --size 64 --model-option width=0.0625"
    succeeds(*arguments.split(), "--recipe", "SDropout", "--out", "full")
    AcceleratorState._reset_state(reset_partial_state=True)
    succeeds(*arguments.split(), "--recipe", "SDropout", "--out", "mixed", "--precision", "bf16")
    assert recorded_recipes(reopened("mixed").state_dict()) == (FME(), SDropout())
    assert not same_weights(Path("full"), Path("mixed"))
    assert history("mixed")[0]["train"]["loss"] == pytest.approx(history("full")[0]["train"]["loss"], rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ("test_resnet --size 32 --model-option in_chans=1", (1, 32, 32)),
        ("test_vit --model-option img_size=48 --model-option dynamic_img_size=false", (3, 48, 48)),
    ],
)
def test_the_result_remembers_its_input(arguments, shape):
    succeeds("train", *arguments.split(), "--data", "data", "--out", "out", "--epochs", 2, "--no-pretrained")
    assert tuple(reopened("out").pretrained_cfg["input_size"]) == shape
    succeeds("audit", "out", "--data", "data", "--out", "out", "--angles", 4, "--most", 1)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    succeeds(*RANDOM.split(), "--out", "unbroken")
    arguments = *RANDOM.split(), "--out", "broken"
    killed(monkeypatch, checkpoint.torch, "save", 2, *arguments)
    refuses("lr was 0.001, not 0.5", *arguments, "--lr", 0.5, leaving=tmp_path)
    shutil.copy("data/red/0.png", "data/red/new.png")
    refuses("images' digest", *arguments, leaving=tmp_path)
    Path("data/red/new.png").unlink()
    killed(monkeypatch, _train, "save_curves", 1, *arguments)
    killed(monkeypatch, Trainer, "_step", 3, *arguments, "--workers", 1)
    killed(monkeypatch, Model, "save", 1, *arguments)
    assert "Resuming at step 18 of 18" in succeeds(*arguments)
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert scores("broken") == pytest.approx(scores("unbroken"))

    refuses("exists already", *arguments, leaving=tmp_path)
    succeeds(*arguments, "--overwrite", "--seed", 1)
    assert not same_weights(tmp_path / "broken", tmp_path / "unbroken")


def swap(one, other):
    Path(one).rename("between")
    Path(other).rename(one)
    Path("between").rename(other)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: swap("data/red", "data/blue"), "--val val", "images' content"),
        (lambda: shutil.copy("data/red/0.png", "data/red/1.png"), "--val val", "images' content"),
        (lambda: swap("val/red", "val/blue"), "--val val", "validation images"),
        (lambda: shutil.rmtree("val/red"), "--val val", "validation images"),
        (lambda: None, "--val data", "validation images"),
        (lambda: None, "--val-fraction 0", "validation images"),
        (lambda: saved_model("model", ["c", "b", "a"]), "--val val", "saved model"),
    ],
    ids=["classes", "image", "val classes", "fewer val", "other val", "no val", "model"],
)
def test_resuming_notices_changed_inputs(tmp_path, monkeypatch, change, options, message):
    colour_folder(tmp_path / "val", each=2)
    for file in tmp_path.glob("*/*/*.png"):  # So that all have one size.
        with Image.open(file) as image:
            image.copy().save(file, "BMP")
    killed(monkeypatch, Trainer, "_step", 2, *SHORT.split(), "--out", "out", "--val", "val", "--checkpoint-seconds", 0)
    change()
    refuses(message, *SHORT.split(), "--out", "out", *options.split(), leaving=tmp_path)


def test_resuming_accepts_the_same_images_from_another_place(monkeypatch):
    killed(monkeypatch, Trainer, "_step", 6, *SHORT.split(), "--out", "out", "--checkpoint-seconds", 0)
    shutil.copytree("data", "moved", copy_function=shutil.copyfile)
    assert "Resuming at step 5 of 6" in succeeds(*SHORT.split(), "--out", "out", "--data", "moved")


def test_a_checkpoint_that_records_less_resumes_and_says_so(monkeypatch):
    killed(monkeypatch, Trainer, "_step", 6, *SHORT.split(), "--out", "out", "--checkpoint-seconds", 0)
    state = torch.load("out/checkpoint.pt")
    del state["run"]["the validation images' digest"]
    torch.save(state, "out/checkpoint.pt")
    result = run(*SHORT.split(), "--out", "out")
    assert (result.exit_code, "Resuming at step 5" in result.stdout) == (0, True)
    assert "taken as unchanged: the validation images' digest." in result.stderr


@pytest.mark.parametrize(
    ("options", "steps"),
    [("", 6), ("--recipe FME", 18), ("--recipe FME --transform none", 6), ("--recipe FME --ensemble-share 0.5", 15)],
)
def test_an_ensemble_first_trains_with_one_view_where_images_are_turned(monkeypatch, options, steps):
    arguments = *SHORT.split(), *options.split(), "--out", "out", "--checkpoint-seconds", 0
    killed(monkeypatch, Trainer, "_step", 3, *arguments)
    assert f"Resuming at step 2 of {steps}." in succeeds(*arguments)
    assert [epoch["epoch"] for epoch in history("out")] == [1, 2]


def test_a_run_that_began_without_phases_ends_without_them(tmp_path, monkeypatch):
    arguments = *SHORT.split(), "--recipe", "FME", "--checkpoint-seconds", 0, "--out"
    succeeds(*arguments, "unbroken", "--ensemble-share", 1)
    killed(monkeypatch, Trainer, "_step", 3, *arguments, "out", "--ensemble-share", 1)
    state = torch.load("out/checkpoint.pt")
    del state["phases"], state["run"]["ensemble_share"]
    torch.save(state, "out/checkpoint.pt")
    killed(monkeypatch, Trainer, "_step", 2, *arguments, "out")
    assert "Resuming at step 3 of 6." in succeeds(*arguments, "out")
    assert same_weights(tmp_path / "out", tmp_path / "unbroken")


def test_recipes_are_compared_by_what_they_state(tmp_path, monkeypatch):
    arguments = *SHORT.split(), "--out", "out", "--checkpoint-seconds", 0
    killed(monkeypatch, Trainer, "_step", 6, *arguments, "--recipe", "FME(reduce=max)")  # As 0.1 recorded FME().
    refuses("recipes was", *arguments, "--recipe", "FME(reduce=mean)", leaving=tmp_path)
    assert "Resuming at step 5 of 18" in succeeds(*arguments, "--recipe", "FME")


def test_overwrite_starts_another_run_again_and_checks_its_images(tmp_path, monkeypatch):
    arguments = *SHORT.split(), "--out", "out", "--epochs", 1, "--checkpoint-seconds", 0
    killed(monkeypatch, Trainer, "_step", 2, *arguments)
    Path("data/red/new.png").write_text("no image")
    result = run(*arguments, "--overwrite")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "new.png as an image" in result.stderr
    Path("data/red/new.png").unlink()
    result = run(*arguments, "--overwrite", "--seed", 1)
    assert (result.exit_code, "Resuming" in result.stdout) == (0, False)
    assert "Starting again" in result.stderr
    assert "seed was 0, not 1" in result.stderr


def test_a_checkpoint_that_does_not_fit_in_memory_is_not_given_up(tmp_path, monkeypatch):
    arguments = *SHORT.split(), "--out", "out", "--checkpoint-seconds", 0, "--overwrite"
    killed(monkeypatch, Trainer, "_step", 2, *arguments)
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: load(*a, **k) if k.get("mmap") else torch.empty(2**60))
    refuses("Out of memory", *arguments, leaving=tmp_path)


def test_drop_rates_survive_a_second_command():
    succeeds("convert", "model", "--out", "first", "--model-option", "drop_rate=0.25")
    succeeds("train", "first", "--data", "data", "--out", "second", "--epochs", 1)
    assert reopened("second").drop_rate == 0.25


@pytest.mark.skipif(sys.platform != "linux", reason="It kills by signal.")
def test_two_processes_resume_after_a_real_kill_under_either_launcher(tmp_path):
    import psutil

    torchrun, arguments = "torch.distributed.run --standalone --nproc-per-node 2", [*RANDOM.split(), "--epochs", "5"]
    unbroken = launch(torchrun, *arguments, "--out", "unbroken")
    assert unbroken.communicate()[0].count("epoch 5/5") == 1
    assert unbroken.returncode == 0

    doomed = launch(torchrun, *arguments, "--out", "broken")
    while doomed.poll() is None and not Path("broken/history.json").exists():
        time.sleep(0.01)
    for process in [*psutil.Process(doomed.pid).children(recursive=True), doomed]:
        process.send_signal(signal.SIGKILL)
    doomed.communicate()
    assert torch.load("broken/checkpoint.pt")["run"]["processes"] == 2
    accelerate = f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {get_free_port()}"
    assert "Resuming" in launch(accelerate, *arguments, "--out", "broken").communicate()[0]
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert scores("broken") == pytest.approx(scores("unbroken"))


class Numbered:
    def __init__(self, count):
        self.images = torch.randn(count, 1, 2, 2)

    def __len__(self):
        return len(self.images)

    def load(self, indices):
        return self.images[indices], torch.tensor(indices)


def test_the_two_phases_against_a_plain_loop(tmp_path):
    examples = Numbered(8)
    examples.images = torch.randn(8, 1, 2, 2)
    plain = nn.Sequential(nn.Conv2d(1, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = convert_model(copy.deepcopy(plain), FME(whole=True))
    settings = Settings(8, 8, "momentum", 0.3, 0, 0, 0, 0, "none", ensemble_share=0.25)
    epochs = Trainer(start_accelerator("fp32"), model, examples, settings, tmp_path / "state.pt").train()
    optimiser = torch.optim.SGD(plain.parameters(), momentum=0.9)
    for place in [*(step / 4 for step in range(24)), 6, 7]:
        optimiser.param_groups[0]["lr"] = 0.3 * (1 + math.cos(math.pi * place / 8)) / 2
        optimiser.zero_grad()
        views = [plain(examples.images.rot90(turns, (2, 3))) for turns in range(1 if place < 6 else 4)]
        F.cross_entropy(sum(views) / len(views), torch.arange(8)).backward()
        optimiser.step()
    assert len(epochs) == 8
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))
    assert turn_error(model, examples.images) < 1e-5


def test_the_loop_against_a_plain_one(tmp_path):
    examples, model = Numbered(8), nn.Sequential(nn.Flatten(), nn.Linear(4, 8, bias=False))
    plain = copy.deepcopy(model)
    settings = Settings(8, 8, "momentum", 0.3, 0.01, 0.25, 0.02, 0.1, "none")
    Trainer(start_accelerator("fp32"), model, examples, settings, tmp_path / "state.pt").train()
    optimiser = torch.optim.SGD(plain.parameters(), momentum=0.9, weight_decay=0.02)
    for rate in [0.1, 0.2, *(0.01 + 0.29 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(6))]:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        F.cross_entropy(plain(examples.images), torch.arange(8), label_smoothing=0.1).backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@given(st.integers(8, 40), st.integers(4, 50), st.integers(1, 4), st.integers(0, 3))
def test_an_epoch_shows_no_image_twice_and_leaves_less_than_a_batch(count, size, processes, epoch):
    examples, settings = Numbered(count), Settings(batch_size=size)
    shares = [TrainingBatches(examples, settings, Share(rank, processes)) for rank in range(processes)]
    steps = range(epoch * shares[0].per_epoch, (epoch + 1) * shares[0].per_epoch)
    shown = [index for share in shares for step in steps for index in share[step][1].tolist()]
    assert count - size < len(shown) == len(set(shown))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.floats(0, 0.5))
def test_holding_out_keeps_every_class_in_training(sizes, fraction):
    folder = Folder(Path(), [f"{name}/{number}.png" for name, size in enumerate(sizes) for number in range(size)])
    shown, held_out = hold_out(folder, fraction)
    assert sorted(shown.files + held_out.files) == sorted(folder.files)
    assert shown.classes() == folder.classes()
    assert abs(len(held_out.files) - fraction * sum(sizes)) <= len(sizes) / 2


@given(st.floats(0, 360), st.integers(3, 12), st.integers(3, 12))
def test_turning_against_scipy(degrees, height, width):
    images = torch.randn(1, 2, height, width)
    expected = ndimage.rotate(images.numpy(), degrees, (2, 3), reshape=False, order=1, mode="grid-constant")
    got = warped(images, torch.tensor([math.radians(degrees)]), torch.ones(1))
    torch.testing.assert_close(got, torch.from_numpy(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("transform", "angles", "reach"), [("A", 4, (1, 1)), ("B", 12, (1, 1)), ("C", 12, (0.5, 1.5))])
def test_the_papers_transforms(transform, angles, reach):
    """A blob ten pixels right of the centre shows each draw's angle and scale."""
    places = torch.arange(41.0) - 20
    blob = torch.exp(-(places[:, None] ** 2 + (places - 10) ** 2) / 4)
    weights = turned_at_random(blob.expand(400, 1, 41, 41), transform)[:, 0]
    y, x = ((weights.sum(axis) * places).sum(1) / weights.sum((1, 2)) for axis in (2, 1))
    assert len((y.atan2(x) * 6 / math.pi).round().remainder(12).unique()) == angles
    assert [value.item() for value in (x.hypot(y) / 10).aminmax()] == pytest.approx(reach, abs=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data data/red", "two classes or more"),
        ("--data cut", "cut/red/7.png as an image"),
        ("--val other", "none of the classes"),
        ("--out data/result", "lies inside"),
        ("--out model --overwrite", "the model itself"),
        ("--optimiser adamv", "Did you mean 'adam"),
        ("--recipe SDropout", "Cannot convert"),
        ("--lr 1e30 --optimiser sgd", "no longer finite"),
        pytest.param("--precision fp16", "needs a GPU", marks=pytest.mark.skipif("torch.accelerator.is_available()")),
    ],
)
def test_bad_input_gives_one_line(tmp_path, arguments, message):
    colour_folder(tmp_path / "other", 1, {"pink": (255, 200, 200)})
    shutil.copytree("data", "cut")
    Path("cut/red/7.png").write_bytes(Path("data/red/7.png").read_bytes()[:900])
    refuses(message, *SHORT.split(), "--out", "out", *arguments.split(), leaving=tmp_path)
