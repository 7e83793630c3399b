"""Detectron2's `DefaultTrainer`, with a mapper and an evaluator for each task."""

import logging
import os
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader, build_detection_train_loader, detection_utils, transforms
from detectron2.engine import DefaultTrainer, TrainerBase, hooks
from detectron2.evaluation import DatasetEvaluators
from detectron2.solver import LRMultiplier
from detectron2.utils import comm

from anyangle.extend import check_choice
from anyangle_detectron2._checkpoints import Checkpointer
from anyangle_detectron2._config import blaming, head_keys, let_warmup_follow
from anyangle_detectron2._data.coco import keypoint_flip_of
from anyangle_detectron2._data.evaluation import SemanticEvaluator
from anyangle_detectron2._data.fitting import fit_to_datasets, has_rotated_boxes
from anyangle_detectron2._data.images import check_images
from anyangle_detectron2._data.mapper import RotationMapper
from anyangle_detectron2._data.object_scores import COCO_DETECTION_LIMIT, BoxEvaluator, RotatedBoxEvaluator
from anyangle_detectron2._runs import save_config
from anyangle_detectron2._solver import make_resumable


class Trainer(DefaultTrainer):  # type: ignore[misc]
    """Trains and evaluates boxes, rotated boxes, masks, keypoints and semantic maps. Data sets may be paths."""

    def __init__(self, cfg: CfgNode) -> None:
        if not cfg.DATASETS.TRAIN:
            raise ValueError("DATASETS.TRAIN is empty. Give the path of a file of COCO annotations.")
        cfg = fit_to_datasets(cfg)
        let_warmup_follow(cfg)
        super().__init__(cfg)
        if cfg.SOLVER.WARMUP_ITERS >= cfg.SOLVER.MAX_ITER > 1:
            logging.getLogger("detectron2").warning(
                "The warm-up of %d steps takes the whole run, so the rate never reaches SOLVER.BASE_LR. "
                "Set SOLVER.WARMUP_ITERS to -1 for a tenth of the run.",
                cfg.SOLVER.WARMUP_ITERS,
            )
        make_resumable(self.optimizer, self.checkpointer.model)

    def build_hooks(self) -> list[hooks.HookBase]:
        # The base makes its checkpointer just before this call, and offers no other way to choose one.
        self.checkpointer: Any = Checkpointer(self.model, self.cfg.OUTPUT_DIR, **self.checkpointer.checkpointables)
        return super().build_hooks()

    def resume_or_load(self, resume: bool = True) -> None:
        self.checkpointer.needs_all_weights = resume and self.checkpointer.has_checkpoint()
        super().resume_or_load(resume)

    def state_dict(self) -> dict[str, Any]:
        # Detectron2 0.6 leaves out the inner trainer, which holds the optimiser. This is its main branch's key.
        return {**super().state_dict(), "_trainer": self._trainer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rates = [group["initial_lr"] for group in self.optimizer.param_groups]
        TrainerBase.load_state_dict(self, state)
        if "_trainer" in state:
            self._trainer.load_state_dict(self._trainer.state_dict() | state["_trainer"])  # AMP may be new.
        else:
            logging.getLogger("detectron2").warning("The checkpoint holds no optimiser, so momentum starts from zero.")
        if isinstance(self.scheduler, LRMultiplier):  # The next step's rate is the config's, which may have changed.
            self.scheduler.base_lrs = rates
            self.scheduler.last_epoch = min(self.scheduler.last_epoch, self.max_iter)
            for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
                group["lr"] = rate

    def train(self) -> Any:
        if comm.is_main_process():
            save_config(self.cfg)
        return super().train()

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        check_images((*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST))
        return build_detection_train_loader(cfg, mapper=build_mapper(cfg, is_train=True))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        return build_detection_test_loader(cfg, dataset_name, mapper=build_mapper(cfg, is_train=False))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Any:
        evaluators = []
        if head_keys(cfg) != ["SEM_SEG_HEAD"]:
            kind = RotatedBoxEvaluator if has_rotated_boxes(cfg) else BoxEvaluator
            folder = os.path.join(cfg.OUTPUT_DIR, "inference", str(cfg.DATASETS.TEST.index(dataset_name)))  # noqa: PTH118
            evaluators.append(
                kind(
                    dataset_name,
                    output_dir=folder,
                    max_dets_per_image=max(COCO_DETECTION_LIMIT, cfg.TEST.DETECTIONS_PER_IMAGE),
                    kpt_oks_sigmas=cfg.TEST.KEYPOINT_OKS_SIGMAS,
                )
            )
        if "SEM_SEG_HEAD" in head_keys(cfg):
            evaluators.append(SemanticEvaluator(dataset_name, cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE))
        return DatasetEvaluators(evaluators)


def build_mapper(cfg: CfgNode, is_train: bool) -> RotationMapper:
    check_choice("INPUT.RANDOM_FLIP", cfg.INPUT.RANDOM_FLIP, ("none", "horizontal", "vertical"))
    check_choice("INPUT.MASK_FORMAT", cfg.INPUT.MASK_FORMAT, ("polygon", "bitmask"))
    augmentations = detection_utils.build_augmentation(cfg, is_train)
    if is_train and cfg.INPUT.CROP.ENABLED:
        augmentations.insert(0, transforms.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
    flip = None
    if is_train and cfg.MODEL.KEYPOINT_ON and cfg.INPUT.RANDOM_FLIP != "none":
        with blaming("INPUT.RANDOM_FLIP"):
            if cfg.INPUT.RANDOM_FLIP == "vertical":
                raise ValueError("Detectron2 swaps keypoints under horizontal flips only. Use those, with a rotation.")
            flip = keypoint_flip_of(cfg.DATASETS.TRAIN)
    topk = cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN if is_train else cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
    return RotationMapper(
        is_train,
        augmentations,
        cfg.INPUT.FORMAT,
        masks=cfg.INPUT.MASK_FORMAT if cfg.MODEL.MASK_ON else None,
        keypoints=cfg.MODEL.KEYPOINT_ON,
        keypoint_flip=flip,
        rotated_boxes=has_rotated_boxes(cfg),
        semantic="SEM_SEG_HEAD" in head_keys(cfg),
        proposal_topk=topk if cfg.MODEL.LOAD_PROPOSALS else None,
        ignore_value=cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE,
    )
