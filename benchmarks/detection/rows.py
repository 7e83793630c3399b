"""The models that the benchmark compares, and their configs."""

from pathlib import Path

from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog
from torch import nn

from anyangle import calibrate
from anyangle_detectron2 import RotationMapper, Trainer, add_anyangle_config, config_file, register_dataset
from anyangle_detectron2._checkpoints import load_for_evaluation
from anyangle_detectron2._data.fitting import fit_to_datasets

FME = ["MODEL.ANYANGLE.FME.ENABLED", True]
AUGMENTED = ["INPUT.RANDOM_ROTATION", "any"]
ROWS = {
    "plain": [],
    "plain, augmented": AUGMENTED,
    "FME, augmented": FME + AUGMENTED,
    "FME": FME,
    "FRPC": ["MODEL.ANYANGLE.FRPC.ENABLED", True],
    "FME unaligned, augmented": [*FME, *AUGMENTED, "MODEL.ANYANGLE.FME.ALIGN", "none"],
}
FINE_TUNED = {"plain, fine-tuned": AUGMENTED, "FME, fine-tuned": FME + AUGMENTED}
"""Digit rows that go on from the plain row's weights, as a user with a detector trained upright would."""
FINE_TUNING_STEPS = 800
LONG = {"plain, 3× the steps": ["SOLVER.MAX_ITER", 1200]}
"""For blood cells: about as much arithmetic as the FME row."""
WRAPPED = ["MODEL.ANYANGLE.WRAPPER.ENABLED", True]
WRAPPERS = {
    "plain, wrapped": ("plain", WRAPPED),
    "plain, wrapped with mean": ("plain", [*WRAPPED, "MODEL.ANYANGLE.WRAPPER.REDUCE", "mean"]),
    "plain, routed": ("plain", [*WRAPPED, "MODEL.ANYANGLE.WRAPPER.ROUTE_BY", "router"]),
}
"""Rows that train nothing: whose weights they use, and their keys."""
TASKS = {
    # One network with a mask head and a semantic head, so that each row trains once.
    "digits": ["MODEL.META_ARCHITECTURE", "PanopticFPN", "MODEL.MASK_ON", True, "SOLVER.MAX_ITER", 1000],
    "bccd": [
        *("MODEL.ANCHOR_GENERATOR.SIZES", [[20, 48], [64, 100]], "MODEL.ROI_HEADS.IN_FEATURES", ["p3"]),
        *("MODEL.ANYANGLE.TIMM.OUT_FEATURES", ["res3", "res4"], "MODEL.FPN.IN_FEATURES", ["res3", "res4"]),
        *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 64, "MODEL.BACKBONE.FREEZE_AT", 2),
        *("SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 0.02, "SOLVER.MAX_ITER", 400),
    ],
}


def rows_of(task: str) -> list[str]:
    return [*ROWS, *FINE_TUNED] if task == "digits" else ["plain", "plain, augmented", "FME", *LONG]


def config(work: Path, task: str, row: str, seed: int) -> CfgNode:
    row, wrapper = WRAPPERS.get(row, (row, []))
    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(config_file("faster_rcnn.yaml"))
    cfg.merge_from_file(str(Path(__file__).with_name("small.yaml")))
    cfg.merge_from_list([FME[0], False, AUGMENTED[0], "none", *TASKS[task], "SEED", seed])
    cfg.merge_from_list((ROWS | FINE_TUNED | LONG)[row] + wrapper)
    folder = work / task / f"seed{seed}"
    if row in FINE_TUNED:
        cfg.MODEL.WEIGHTS = str(folder / "plain" / "model_final.pth")
        cfg.SOLVER.MAX_ITER = FINE_TUNING_STEPS
    cfg.DATASETS.TRAIN = (str(work / task / "data" / "train_0.json"),)
    cfg.OUTPUT_DIR = str(folder / row.replace(",", "").replace(" ", "_"))
    return cfg


def trained(work: Path, task: str, row: str, *splits: str, seed: int = 0) -> tuple[CfgNode, nn.Module]:
    cfg = config(work, task, row, seed)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (), tuple(str(work / task / "data" / f"{split}.json") for split in splits)
    cfg = fit_to_datasets(cfg)
    model = Trainer.build_model(cfg).eval()
    load_for_evaluation(model, cfg.OUTPUT_DIR, f"{cfg.OUTPUT_DIR}/model_final.pth", resume=False)
    if cfg.MODEL.ANYANGLE.WRAPPER.ROUTE_BY:
        records = DatasetCatalog.get(register_dataset(str(work / task / "data" / "train_0.json")))
        mapper = RotationMapper(False, [], cfg.INPUT.FORMAT)
        calibrate(model, ([mapper(record)] for record in records[:300]))
    return cfg, model
