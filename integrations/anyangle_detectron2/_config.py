"""The config keys, and the recipes that they stand for."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from anyangle import FME, FRPC, Recipe, Route, SDropout
from anyangle.extend import check_choice, listing
from anyangle_detectron2._solver import FOLLOWS_THE_RUN, LONGEST_WARMUP

_CONFIGS = Path(__file__).parent / "configs"
_RECIPE_KEYS: dict[str, type[Recipe]] = {"FME": FME, "FRPC": FRPC}
_UNSET: dict[str, Any] = {"through": "", "layers": []}
"""What stands for None, since a key keeps the type of its default."""
_HEAD_KEYS = {
    "GeneralizedRCNN": ("RPN", "ROI_HEADS"),
    "PanopticFPN": ("RPN", "ROI_HEADS", "SEM_SEG_HEAD"),
    "ProposalNetwork": ("RPN",),
    "RetinaNet": ("RETINANET",),
    "SemanticSegmentor": ("SEM_SEG_HEAD",),
}


def _defaults() -> CfgNode:
    node = CfgNode()
    for key, kind in _RECIPE_KEYS.items():
        defaults = kind().to_dict()
        options = {name.upper(): _UNSET.get(name, value) for name, value in defaults.items() if name != "recipe"}
        node[key] = CfgNode({"ENABLED": False, **options})
    node.SPLIT_DROPOUT = 0.0
    node.WRAPPER = CfgNode(
        {"ENABLED": False, "VIEWS": "c4", "REDUCE": "confidence", "IOU_THRESH": 0.5, "KEYPOINT_FLIP": []}
    )
    node.WRAPPER.ROUTE_BY = ""
    node.WRAPPER.ROUTE_COST = Route().cost
    node.TIMM = CfgNode(
        {"NAME": "", "PRETRAINED": True, "OUT_FEATURES": ["res2", "res3", "res4", "res5"], "NORM": "FrozenBN"}
    )
    node.TIMM.KWARGS = CfgNode(new_allowed=True)
    # A run records these.
    node.LABELS = CfgNode({"THING_CLASSES": [], "STUFF_CLASSES": [], "KEYPOINT_NAMES": [], "KEYPOINT_FLIP": []})
    node.INITIAL_WEIGHTS = None
    return node.clone()


def add_anyangle_config(cfg: CfgNode) -> CfgNode:
    """Add the keys `MODEL.ANYANGLE` and `INPUT.RANDOM_ROTATION`, all switched off. Values set before are kept.

    From here on, `SOLVER.WARMUP_ITERS` is a tenth of `SOLVER.MAX_ITER` and at most 1,000, until it is set.
    """
    let_warmup_follow(cfg)
    cfg.MODEL.setdefault("ANYANGLE", _defaults())
    cfg.INPUT.setdefault("RANDOM_ROTATION", "none")
    return cfg


def let_warmup_follow(cfg: CfgNode) -> None:
    """Only before the keys are added does Detectron2's default mean that nobody has set it."""
    if "ANYANGLE" not in cfg.MODEL and cfg.SOLVER.WARMUP_ITERS == LONGEST_WARMUP:
        cfg.SOLVER["WARMUP_ITERS"] = FOLLOWS_THE_RUN


def labels_of(cfg: CfgNode) -> dict[str, list[Any]]:
    """What a run has recorded of its data sets' metadata."""
    return {key.lower(): value for key, value in keys_of(cfg).get("LABELS", _defaults().LABELS).items()}


def without_download(cfg: CfgNode) -> CfgNode:
    """For a model that gets all its weights from a checkpoint, and so needs none of timm's."""
    cfg = cfg.clone()
    if keys_of(cfg).TIMM.NAME:
        cfg.MODEL.ANYANGLE.TIMM["PRETRAINED"] = False
    return cfg


def config_file(name: str) -> str:
    """The path of a config that ships with the package, such as `"mask_rcnn.yaml"`."""
    check_choice("config", name, sorted(path.name for path in _CONFIGS.iterdir() if path.is_file()))
    return str(_CONFIGS / name)


def keys_of(cfg: CfgNode) -> CfgNode:
    """Assigning to a misspelt key adds it without a word, so look for those."""
    defaults = _defaults()
    keys = cfg.MODEL.get("ANYANGLE", defaults)
    for section, node in keys.items():
        check_choice("key of MODEL.ANYANGLE:", section, list(defaults))
        for key in node if isinstance(node, CfgNode) else ():
            check_choice(f"key of MODEL.ANYANGLE.{section}:", key, list(defaults[section]))
    return keys


def head_keys(cfg: CfgNode) -> list[str]:
    """The sections of MODEL that describe this architecture's heads."""
    has_rpn = cfg.MODEL.PROPOSAL_GENERATOR.NAME != "PrecomputedProposals"
    return [key for key in _HEAD_KEYS.get(cfg.MODEL.META_ARCHITECTURE, ()) if key != "RPN" or has_rpn]


@contextlib.contextmanager
def blaming(key: str) -> Iterator[None]:
    """Let an error about a value name its key."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


def check_section(cfg: CfgNode, section: str, is_used: bool, reason: str) -> None:
    """Refuse changed keys in a section that is not in use."""
    node, defaults = keys_of(cfg)[section], _defaults()[section]
    changed = [key for key, value in node.items() if (list(value) if type(value) is tuple else value) != defaults[key]]
    if changed and not is_used:
        raise ValueError(f"MODEL.ANYANGLE.{section} sets {listing(changed)}, which would be ignored: {reason}.")


def is_enabled(cfg: CfgNode, section: str) -> bool:
    enabled = keys_of(cfg)[section].ENABLED
    check_section(cfg, section, enabled, "ENABLED is False")
    return enabled


def backbone_recipes(cfg: CfgNode) -> list[Recipe]:
    recipes = []
    for section, kind in _RECIPE_KEYS.items():
        if is_enabled(cfg, section):
            options = {key.lower(): value for key, value in keys_of(cfg)[section].items() if key != "ENABLED"}
            with blaming(f"MODEL.ANYANGLE.{section}"):
                recipes.append(kind(**{name: value for name, value in options.items() if value or name not in _UNSET}))
    return recipes


def wrapper_views(cfg: CfgNode) -> str | Route:
    keys = keys_of(cfg).WRAPPER
    cost = None if Route().cost == keys.ROUTE_COST else keys.ROUTE_COST
    if cost is not None and not keys.ROUTE_BY:
        raise ValueError("ROUTE_COST would be ignored: ROUTE_BY is empty.")
    return Route(keys.VIEWS, keys.ROUTE_BY, cost) if keys.ROUTE_BY else keys.VIEWS


def head_recipes(cfg: CfgNode) -> list[Recipe]:
    with blaming("MODEL.ANYANGLE.SPLIT_DROPOUT"):
        return [SDropout(rate)] if (rate := keys_of(cfg).SPLIT_DROPOUT) else []
