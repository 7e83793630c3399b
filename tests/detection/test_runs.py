"""A run's folder stands alone, wherever it lies and wherever it is opened from."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from detectron2.config import LazyConfig
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from torch.testing import assert_close

from anyangle_detectron2 import Trainer
from small import (
    KEYPOINTS,
    WRAPPER_ON,
    add_grouping_category,
    arguments,
    config,
    lazy_arguments,
    picture,
    rewritten,
    run,
    saved_config,
    stock_config,
    weights,
    write_dataset,
)

DATA = "shapes/annotations.json"
LONGER = {"yaml": ["SOLVER.MAX_ITER", 2], "lazy": ["train.max_iter=2"]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with its data and two runs, trained with relative paths, and the runs' scores."""
    project = tmp_path_factory.mktemp("project")
    (project / "shapes").mkdir()
    write_dataset(project / "shapes")
    flags = "--train", DATA, "--test", f"{DATA}::shapes"
    with chdir(project):
        scores = {
            "yaml": run(arguments("keypoint_rcnn", "runs/yaml", *flags, options={"SOLVER.MAX_ITER": 1})),
            "lazy": run(lazy_arguments("runs/lazy", *flags, steps=1)),
        }
    return project, scores


@pytest.fixture
def project(trained):
    return trained[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.suffix in (".pth", ".yaml", ".json")}


def as_version_0_1_saved_it(folder, **changes):
    """Paths as they were typed, no trained weights or names in the config, and no optimiser in the checkpoint."""
    keys = yaml.safe_load((folder / "config.yaml").read_text())
    checkpoint = weights(folder / "model_final.pth")
    if "MODEL" in keys:
        del keys["MODEL"]["ANYANGLE"]["LABELS"], keys["MODEL"]["ANYANGLE"]["INITIAL_WEIGHTS"]
        del checkpoint["trainer"]["_trainer"]
        keys["MODEL"]["WEIGHTS"], keys["SOLVER"]["WARMUP_ITERS"] = "", 1000
        keys["DATASETS"].update(changes.get("datasets", {}))
        keys["OUTPUT_DIR"] = changes["output"]
    else:
        del keys["anyangle"]
        for group in checkpoint["trainer"]["optimizer"]["param_groups"]:
            del group["param_names"]
        keys["train"].update(init_checkpoint="", output_dir=changes["output"])
        for split in ("train", "test"):
            keys["dataloader"][split]["dataset"]["names"] = DATA
    (folder / "config.yaml").write_text(yaml.safe_dump(keys))
    torch.save(checkpoint, folder / "model_final.pth")


def test_a_predictor_needs_nothing_but_the_folder(project, tmp_path, monkeypatch):
    for name in ("config.yaml", "model_final.pth"):
        text = (project / "runs/yaml" / name).read_bytes()
        if name == "config.yaml":  # As if it had been trained on another machine, from timm's weights.
            text = text.replace(bytes(project), b"/gone").replace(b"PRETRAINED: false", b"PRETRAINED: true")
            text = text.replace(b"DEVICE: cpu", b"DEVICE: cuda")
        (tmp_path / name).write_bytes(text)
    create = timm.create_model

    def offline(name, pretrained=False, **options):
        assert not pretrained
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    cfg = saved_config(tmp_path)
    cfg.merge_from_list([WRAPPER_ON, True, "MODEL.ANYANGLE.WRAPPER.VIEWS", "flip"])  # It needs the flip map.
    predictor = DefaultPredictor(cfg)
    assert_close(predictor.model.state_dict(), dict(weights(tmp_path / "model_final.pth")["model"]), check_device=False)
    assert (predictor.metadata.thing_classes, predictor.metadata.keypoint_names) == (["near", "far"], KEYPOINTS)
    assert cfg.MODEL.ANYANGLE.LABELS.KEYPOINT_FLIP == [0, 2, 1]
    assert len(predictor(picture().permute(1, 2, 0).numpy())["instances"]) > 0


@pytest.mark.parametrize("kind", LONGER)
def test_a_copy_scores_the_same_and_goes_on_in_its_own_folder(kind, trained, project, tmp_path, monkeypatch):
    original = contents(project / "runs" / kind)
    monkeypatch.chdir(shutil.copytree(project / "runs" / kind, tmp_path / "copy"))
    np.testing.assert_equal(run(["--config-file", "config.yaml", "--eval-only"]), trained[1][kind])
    run(["--config-file", "config.yaml", "--resume", *LONGER[kind]])
    assert weights("model_final.pth")["iteration"] == 1
    assert contents(project / "runs" / kind) == original


def test_a_lazy_run_names_its_weights_and_classes(project, tmp_path):
    shutil.copytree(project / "runs/lazy", tmp_path / "copy")
    cfg = LazyConfig.load(str(tmp_path / "copy/config.yaml"))
    assert cfg.train.init_checkpoint == str(tmp_path / "copy/model_final.pth")
    assert cfg.anyangle.labels.thing_classes == ["near", "far"]


def test_data_that_moved_with_the_run_is_found(project, tmp_path):
    moved = shutil.copytree(project, tmp_path / "moved")
    assert list(saved_config(moved / "runs/yaml").DATASETS.TRAIN) == [str(project / DATA)]
    path = moved / "runs/yaml/config.yaml"
    path.write_text(path.read_text().replace(str(project), "/gone"))
    assert list(saved_config(path.parent).DATASETS.TEST) == [f"{moved / DATA}::{moved / 'shapes'}"]


def test_the_config_names_the_last_checkpoint_unless_another_is_chosen(project, tmp_path):
    folder = shutil.copytree(project / "runs/yaml", tmp_path / "run")
    (folder / "model_final.pth").rename(folder / "model_0000004.pth")
    (folder / "last_checkpoint").write_text("model_0000004.pth")
    assert Path(saved_config(folder).MODEL.WEIGHTS) == folder / "model_0000004.pth"
    (folder / "last_checkpoint").unlink()
    with pytest.raises(AssertionError, match=r"model_final.pth not found"):
        DefaultPredictor(saved_config(folder))
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace("model_final", "model_routed"))
    assert Path(saved_config(folder).MODEL.WEIGHTS) == folder / "model_routed.pth"


def test_final_weights_alone_are_an_earlier_run(dataset, tmp_path):
    (tmp_path / "model_final.pth").write_bytes(b"precious")
    with pytest.raises(ValueError, match="holds an earlier run"):
        run(arguments("faster_rcnn", tmp_path, "--train", dataset))


def test_a_new_run_from_a_saved_config_starts_where_that_one_did(project, tmp_path):
    start, keys = project / "runs/yaml/model_final.pth", ["--config-file", project / "runs/yaml/config.yaml"]
    run([*keys, "OUTPUT_DIR", tmp_path / "tuned", "MODEL.WEIGHTS", start, "DATASETS.TEST", ()])
    run(["--config-file", tmp_path / "tuned/config.yaml", "--resume", "SOLVER.MAX_ITER", 2])
    run(["--config-file", tmp_path / "tuned/config.yaml", "OUTPUT_DIR", tmp_path / "again", "SOLVER.BASE_LR", 0.0])
    assert_close(weights(tmp_path / "again/model_final.pth")["model"], weights(start)["model"], rtol=0, atol=0)


def test_the_config_of_a_plain_detectron2_run_keeps_its_initial_weights(dataset, tmp_path):
    start, options = tmp_path / "model_final.pth", {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 0.0, "DATASETS.TEST": ()}
    cfg = stock_config(options=options | {"MODEL.WEIGHTS": str(start), "OUTPUT_DIR": str(tmp_path)})
    del cfg.MODEL["ANYANGLE"], cfg.INPUT["RANDOM_ROTATION"]
    cfg.SOLVER.WARMUP_ITERS = 0
    torch.save({"model": build_model(cfg).state_dict()}, start)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    run(["--config-file", tmp_path / "config.yaml", "--train", dataset, "OUTPUT_DIR", tmp_path / "new", "SEED", 1])
    assert_close(weights(tmp_path / "new/model_final.pth")["model"], weights(start)["model"], rtol=0, atol=0)


@pytest.mark.parametrize("kind", LONGER)
@pytest.mark.parametrize("flag", ["--eval-only", "--resume"])
def test_a_run_refuses_data_whose_classes_are_swapped(kind, flag, project, dataset, tmp_path):
    def swap(data):
        data["categories"][0]["name"], data["categories"][1]["name"] = "far", "near"

    swapped, folder = rewritten(dataset, tmp_path / "swapped.json", swap), project / "runs" / kind
    flags = flag, "--train", swapped, "--test", swapped
    if flag == "--eval-only":
        argv = ["--config-file", folder / "config.yaml", *flags]
    else:
        argv = lazy_arguments(folder, *flags) if kind == "lazy" else arguments("keypoint_rcnn", folder, *flags)
    with pytest.raises(ValueError, match=r"trained with the thing_classes \['near', 'far'\]"):
        run(argv)


def test_the_trainer_saves_a_config_but_not_over_one_written_by_hand(dataset, tmp_path):
    cfg = config("semantic_fpn", {"DATASETS.TRAIN": (dataset,), "OUTPUT_DIR": str(tmp_path), "SOLVER.MAX_ITER": 1})
    Trainer(cfg).train()
    assert saved_config(tmp_path).MODEL.ANYANGLE.LABELS.STUFF_CLASSES == ["background", "near", "far"]
    (tmp_path / "config.yaml").write_text(text := "VERSION: 2\nMODEL:\n  ANYANGLE:\n    SPLIT_DROPOUT: 0.0\n")
    Trainer(cfg).train()
    assert (tmp_path / "config.yaml").read_text() == text
    assert saved_config(tmp_path).MODEL.WEIGHTS == ""


@pytest.mark.parametrize("kind", LONGER)
def test_a_run_of_version_0_1_opens_from_anywhere(kind, trained, project, tmp_path):
    shutil.copytree(project / "shapes", tmp_path / "shapes")
    folder = shutil.copytree(project / "runs" / kind, tmp_path / "runs/old")
    as_version_0_1_saved_it(folder, output="runs/old", datasets={"TRAIN": [DATA], "TEST": [DATA]})
    np.testing.assert_equal(run(["--config-file", folder / "config.yaml", "--eval-only"]), trained[1][kind])
    run(["--config-file", folder / "config.yaml", "--resume", *LONGER[kind]])
    assert weights(folder / "model_final.pth")["iteration"] == 1


def test_a_model_that_has_an_output_for_a_grouping_category_keeps_it(dataset, tmp_path):
    data, folder = rewritten(dataset, tmp_path / "grouped.json", add_grouping_category), tmp_path / "run"
    options = {"MODEL.ROI_HEADS.NUM_CLASSES": 3, "SOLVER.MAX_ITER": 1}
    scores = run(arguments("faster_rcnn", folder, "--train", data, "--test", data, options=options))
    as_version_0_1_saved_it(folder, output=str(folder))
    DatasetCatalog.remove(data)
    MetadataCatalog.remove(data)
    np.testing.assert_equal(run(arguments("faster_rcnn", folder, "--test", data, "--eval-only", "--resume")), scores)
    assert MetadataCatalog.get(data).thing_classes == ["shapes", "near", "far"]
    assert Path(saved_config(folder).MODEL.WEIGHTS) == folder / "model_final.pth"
