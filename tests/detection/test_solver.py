"""The warm-up, and what a resumed optimiser holds."""

import json

import pytest
import torch
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.solver import build_lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from anyangle_detectron2 import Trainer, add_anyangle_config, config_file
from small import arguments, config, lazy_arguments, run, saved_config, stock_config, weights


def rates(cfg, *steps):
    scheduler = build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1)]))
    return [scheduler._multiplier(step / cfg.SOLVER.MAX_ITER) for step in steps]


@pytest.mark.parametrize(("length", "warmup"), [(60, 6), (1000, 100), (5000, 500), (90000, 1000)])
def test_the_warmup_follows_the_runs_length(length, warmup):
    lazy = LazyConfig.apply_overrides(LazyConfig.load(config_file("mask_rcnn_lazy.py")), [f"train.max_iter={length}"])
    steps, options = (0, warmup // 2, warmup), {"SOLVER.MAX_ITER": length}
    for found in (
        rates(config(options=options), *steps),
        rates(stock_config(options=options), *steps),
        [instantiate(lazy.lr_multiplier)(step / length) for step in steps],
    ):
        assert found == pytest.approx([0.001, 0.5, 1], rel=0.03)


@pytest.mark.parametrize("warmup", [0, 7, 1000])
def test_a_warmup_that_is_set_is_kept(warmup, tmp_path):
    (tmp_path / "own.yaml").write_text(f"VERSION: 2\nSOLVER:\n  WARMUP_ITERS: {warmup}\n")
    listed, assigned, merged = config(options={"SOLVER.WARMUP_ITERS": warmup}), config(), config()
    assigned.SOLVER.WARMUP_ITERS = warmup
    merged.merge_from_file(str(tmp_path / "own.yaml"))
    assert [add_anyangle_config(cfg).SOLVER.WARMUP_ITERS for cfg in (listed, assigned, merged)] == [warmup] * 3
    lazy = LazyConfig.load(config_file("mask_rcnn_lazy.py"))
    lazy = LazyConfig.apply_overrides(lazy, [f"lr_multiplier.warmup_length={warmup / 2000}"])
    assert instantiate(lazy.lr_multiplier.warmup_length) == warmup / 2000


@pytest.mark.parametrize(("warmup", "is_reported"), [(1000, True), (-1, False)])
def test_a_warmup_that_takes_the_whole_run_is_reported(warmup, is_reported, dataset, tmp_path):
    run(arguments("faster_rcnn", tmp_path, "--train", dataset, options={"SOLVER.WARMUP_ITERS": warmup}))
    assert ("takes the whole run" in (tmp_path / "log.txt").read_text()) == is_reported


def test_a_config_without_the_keys_keeps_detectron2s_warmup_outside_the_trainer(dataset, tmp_path):
    assert get_cfg().SOLVER.WARMUP_ITERS == 1000
    cfg = stock_config(options={"DATASETS.TRAIN": (dataset,), "DATASETS.TEST": (), "OUTPUT_DIR": str(tmp_path)})
    del cfg.MODEL["ANYANGLE"], cfg.INPUT["RANDOM_ROTATION"]
    cfg.SOLVER.WARMUP_ITERS = 1000
    Trainer(cfg).train()
    assert json.loads((tmp_path / "metrics.json").read_text())["lr"] == cfg.SOLVER.BASE_LR
    (plain := get_cfg()).merge_from_file(str(tmp_path / "config.yaml"))
    assert (plain.SOLVER["WARMUP_ITERS"], plain.MODEL.WEIGHTS) == (1, str(tmp_path / "model_final.pth"))


@pytest.fixture
def steps():
    """Before each step of any optimiser: its first group's settings, and each parameter's state by name."""
    seen = []

    def note(optimizer, *_):
        named = (zip(group["param_names"], group["params"], strict=True) for group in optimizer.param_groups)
        states = {name: optimizer.state.get(parameter, {}) for pairs in named for name, parameter in pairs}
        copies = {name: {key: value.clone() for key, value in state.items()} for name, state in states.items()}
        seen.append((dict(optimizer.param_groups[0]), copies))

    with register_optimizer_step_pre_hook(note):
        yield seen


@pytest.mark.parametrize("kind", ["yaml", "lazy"])
def test_a_resumed_run_has_the_momentum_and_the_rate_that_it_saved(kind, dataset, tmp_path, steps):
    if kind == "yaml":
        run(arguments("faster_rcnn", tmp_path, "--train", dataset, options={"SOLVER.CHECKPOINT_PERIOD": 2}))
    else:
        flags = "--train", dataset, "--test", dataset
        run(lazy_arguments(tmp_path, *flags, steps=3, overrides=["train.checkpointer.period=2"]))
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")  # As if it had been stopped there.
    run(["--config-file", tmp_path / "config.yaml", "--resume"])
    _, _, (settings, states), (resumed_settings, resumed_states) = steps
    assert any(state["momentum_buffer"].any() for state in states.values())
    assert_close(resumed_states, states, rtol=0, atol=0)
    assert resumed_settings["lr"] == settings["lr"] == pytest.approx(0.25e-4)


def test_a_resumed_run_follows_a_changed_config(dataset, tmp_path, steps):
    run(arguments("faster_rcnn", tmp_path, "--train", dataset, options={"SOLVER.MAX_ITER": 2}))
    saved = weights(tmp_path / "model_final.pth")["trainer"]["_trainer"]["optimizer"]
    names = [name for group in saved["param_groups"] for name in group["param_names"]]
    changes = ["SOLVER.MAX_ITER", 4, "SOLVER.BASE_LR", 1e-5, "SOLVER.MOMENTUM", 0.5, "MODEL.BACKBONE.FREEZE_AT", 0]
    run(["--config-file", tmp_path / "config.yaml", "--resume", *changes])
    settings, states = steps[2]
    assert (settings["lr"], settings["momentum"]) == (pytest.approx(0.5e-5), 0.5)
    assert len(states) > len(names)
    expected = {names[index]: state for index, state in saved["state"].items()}
    assert_close({name: state for name, state in states.items() if state}, expected, rtol=0, atol=0)
    cfg = saved_config(tmp_path)
    cfg.SOLVER.MAX_ITER = 300
    assert cfg.SOLVER.WARMUP_ITERS == 30


def test_a_lazy_config_resumes_adam(dataset, tmp_path, steps):
    (tmp_path / "adam.py").write_text(
        "from detectron2.config import LazyConfig\n"
        "from anyangle_detectron2 import config_file\n"
        "globals().update(LazyConfig.load(config_file('mask_rcnn_lazy.py')).items())\n"
        "del optimizer.momentum\n"
        "optimizer._target_, optimizer.betas = 'torch.optim.AdamW', (0.9, 0.99)\n"
    )
    argv = lazy_arguments(tmp_path, "--train", dataset, "--test", dataset, steps=1)
    run(["--config-file", tmp_path / "adam.py", *argv[2:]])
    run(["--config-file", tmp_path / "config.yaml", "--resume", "train.max_iter=2"])
    assert {int(state["step"]) for state in steps[1][1].values()} == {1}
