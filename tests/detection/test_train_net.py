"""The command, end to end, with each shipped config."""

import json
import math
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.utils.file_io import PathHandler, PathManager
from torch.testing import assert_close

from anyangle_detectron2 import add_anyangle_config, config_file, train_net
from small import CONFIGS, FME_ON, FRPC_ON, WRAPPER_ON, arguments, lazy_arguments, picture, run, weights


def test_these_are_all_the_shipped_configs():
    shipped = {path.name for path in Path(config_file("base.yaml")).parent.glob("*.*")}
    assert shipped == {"mask_rcnn_lazy.py", *(f"{name}.yaml" for name in ("base", "faster_rcnn_small", *CONFIGS))}


@pytest.mark.parametrize("name", CONFIGS)
def test_each_config_trains_saves_reloads_and_predicts(name, dataset, rotated_dataset, tmp_path):
    data = rotated_dataset if name == "rotated_rcnn" else dataset
    options = {FRPC_ON: True, "MODEL.ANYANGLE.SPLIT_DROPOUT": 0.5 if name.endswith("rcnn") else 0.0}
    scores = run(arguments(name, tmp_path, "--train", data, "--test", data, options=options))
    tasks = {"mask_rcnn": {"bbox", "segm"}, "keypoint_rcnn": {"bbox", "keypoints"}, "semantic_fpn": {"sem_seg"}}
    assert scores.keys() == tasks.get(name, {"bbox"})
    assert all(math.isfinite(next(iter(task.values()))) for task in scores.values())
    saved_config, final = tmp_path / "config.yaml", tmp_path / "model_final.pth"
    before = saved_config.read_text()
    np.testing.assert_equal(run(["--config-file", str(saved_config), "--eval-only", "--resume"]), scores)
    wrapped = run(["--config-file", str(saved_config), "--eval-only", "MODEL.WEIGHTS", str(final), WRAPPER_ON, "True"])
    assert wrapped.keys() == scores.keys()
    assert saved_config.read_text() == before

    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(str(saved_config))
    predictor = DefaultPredictor(cfg)
    assert_close(predictor.model.state_dict(), dict(weights(final)["model"]))
    output = predictor(picture().permute(1, 2, 0).numpy())
    if name == "semantic_fpn":
        assert output["sem_seg"].shape == (3, 50, 83)
    else:
        assert set(output["instances"].pred_classes.tolist()) in ({0}, {1}, {0, 1})


def test_a_run_resumes_and_is_never_overwritten_unasked(dataset, tmp_path):
    argv = arguments("faster_rcnn", tmp_path, "--train", dataset, options={"SOLVER.MAX_ITER": 2})
    subprocess.run([sys.executable, "-m", "anyangle_detectron2.train_net", *argv], check=True, capture_output=True)
    first, saved_config = weights(tmp_path / "model_final.pth"), (tmp_path / "config.yaml").read_text()
    resume = ["--config-file", str(tmp_path / "config.yaml"), "--resume", "SOLVER.MAX_ITER", "4"]
    with pytest.raises(SystemExit, match="holds an earlier run"):
        train_net.main(argv)
    with pytest.raises(SystemExit, match="only the checkpoint has FME"):
        train_net.main([*resume, FME_ON, "False"])
    assert (tmp_path / "config.yaml").read_text() == saved_config
    run(resume)
    second = weights(tmp_path / "model_final.pth")
    assert (first["iteration"], second["iteration"]) == (1, 3)
    assert second["trainer"]["hooks"]["LRScheduler"]["last_epoch"] == 4
    key = "roi_heads.box_head.fc1.weight"
    assert 0 < (second["model"][key] - first["model"][key]).abs().max() < 1e-2


def test_the_lazy_config_trains_resumes_and_evaluates(dataset, tmp_path):
    def lazy(steps, *flags):
        return run(lazy_arguments(tmp_path, "--train", dataset, "--test", dataset, *flags, steps=steps))

    lazy(2)
    scores, saved = lazy(3, "--resume"), weights(tmp_path / "model_final.pth")
    assert saved["iteration"] == 2
    assert "backbone.bottom_up.anyangle_record" in saved["model"]
    assert scores.keys() == {"bbox", "segm"}
    np.testing.assert_equal(lazy(3, "--resume", "--eval-only"), scores)


@pytest.mark.filterwarnings("ignore:The router finds")
def test_a_router_is_fitted_saved_and_used_again(dataset, tmp_path):
    data = json.loads(Path(dataset).read_text())
    data["images"] += [{**data["images"][2], "id": number} for number in range(4, 44)]
    (tmp_path / "many.json").write_text(json.dumps(data))
    run(arguments("faster_rcnn", tmp_path, "--train", dataset))
    evaluate = ["--config-file", str(tmp_path / "config.yaml"), "--eval-only", "--test", dataset]
    keys = [WRAPPER_ON, "True", "MODEL.ANYANGLE.WRAPPER.ROUTE_BY", "router"]
    with pytest.raises(SystemExit, match="Pass --calibrate"):
        train_net.main([*evaluate, "--resume", *keys])
    scores = run([*evaluate, "--resume", "--calibrate", f"{tmp_path / 'many.json'}::{Path(dataset).parent}", *keys])
    np.testing.assert_equal(run([*evaluate, *keys, "MODEL.WEIGHTS", str(tmp_path / "model_routed.pth")]), scores)


def test_paths_go_through_iopath(dataset, tmp_path):
    class Bucket(PathHandler):
        def _get_supported_prefixes(self):
            return ["bucket://"]

        def _get_local_path(self, path, **kwargs):
            return str(Path(dataset).parent / Path(path).name)

        def _isfile(self, path, **kwargs):
            return Path(self._get_local_path(path)).is_file()

        def _open(self, path, mode="r", **kwargs):
            return Path(self._get_local_path(path)).open(mode)

    PathManager.register_handler(Bucket(), allow_override=True)
    remote = "bucket://shapes/annotations.json"
    assert "bbox" in run(arguments("faster_rcnn", tmp_path, "--train", remote, "--test", remote))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("suffix", ["pkl", "pth"])
def test_weights_run_no_pickled_code(dataset, tmp_path, suffix):
    path, payload = tmp_path / f"weights.{suffix}", {"model": Trap(tmp_path / "ran")}
    path.write_bytes(pickle.dumps(payload)) if suffix == "pkl" else torch.save(payload, path)
    with pytest.raises(SystemExit, match="mkdir"):
        train_net.main(arguments("faster_rcnn", tmp_path, "--train", dataset, options={"MODEL.WEIGHTS": path}))
    assert not (tmp_path / "ran").exists()


def test_an_evaluation_needs_every_weight(dataset, tmp_path):
    path = tmp_path / "few.pkl"
    path.write_bytes(pickle.dumps({"model": {"backbone.fpn_lateral2.bias": np.zeros(32)}, "__author__": "zoo"}))
    with pytest.raises(SystemExit, match=r"lacks.*roi_heads\.box_predictor"):
        train_net.main(
            arguments("faster_rcnn", tmp_path, "--test", dataset, "--eval-only", options={"MODEL.WEIGHTS": path})
        )


@pytest.mark.parametrize(
    ("name", "flags", "options", "message"),
    [
        ("faster_rcnn", "", {}, "DATASETS.TRAIN is empty"),
        ("faster_rcnn", "--train missing.json", {}, "'missing.json' is neither"),
        ("faster_rcnn", "--train {data}::elsewhere", {}, "elsewhere"),
        ("faster_rcnn", "--train {rotated}", {}, "has a rotated box, which needs rotated_rcnn.yaml"),
        ("mask_rcnn", "--train {boxes}", {}, "1.png has no segmentation"),
        ("semantic_fpn", "--train {boxes}", {}, "1.png has no segmentation"),
        ("keypoint_rcnn", "--train {boxes}", {}, "does not have 3 keypoints"),
        ("faster_rcnn", "--train {data}", {"MODEL.ROI_HEADS.NUM_CLASSES": 5}, "NUM_CLASSES is 5, and .* has 2"),
        ("faster_rcnn", "--train {data}", {"MODEL.ANYANGLE.FME.VIEW": "c4"}, "MODEL.ANYANGLE.FME.VIEW"),
        ("faster_rcnn", "--train {data}", {"INPUT.RANDOM_FLIP": "both"}, "INPUT.RANDOM_FLIP 'both'"),
        ("faster_rcnn", "--train {data}", {"TEST.AUG.ENABLED": True}, "TEST.AUG would be ignored"),
        ("faster_rcnn", "--train {data}", {"MODEL.WEIGHTS": "gone.pth"}, "gone.pth does not exist"),
        ("faster_rcnn", "--test {data} --eval-only", {}, "no weights to evaluate"),
        ("fast_rcnn", "--train {data}", {}, "Did you mean 'faster_rcnn.yaml'"),
    ],
)
def test_bad_input_ends_with_its_cause(name, flags, options, message, dataset, rotated_dataset, tmp_path):
    data = json.loads(Path(dataset).read_text())
    for annotation in data["annotations"]:
        del annotation["segmentation"], annotation["keypoints"]
    (tmp_path / "boxes.json").write_text(json.dumps(data))
    flags = flags.format(
        data=dataset, rotated=rotated_dataset, boxes=f"{tmp_path / 'boxes.json'}::{Path(dataset).parent}"
    )
    with pytest.raises(SystemExit, match=message):
        train_net.main(arguments(name, tmp_path / "run", *flags.split(), options=options))
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_the_manuals_examples_run(dataset, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "detectron2.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples), "detectron2.md", "exec"), {"__name__": "example"})
