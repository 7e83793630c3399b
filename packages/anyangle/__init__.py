"""Make the vision model you already have rotation-proof with one call."""

from anyangle._audit.measure import audit
from anyangle._audit.result import Audit
from anyangle._conv.functional import frpc_conv2d
from anyangle._conv.layer import FRPCConv2d
from anyangle._detect.wrap import wrap_detector
from anyangle._dropout.layer import SplitDropout
from anyangle._engine.layer import FeatureEnsemble
from anyangle._recipes import FME, FRPC, RPC, Recipe, Route, SDropout
from anyangle._surgery.calibrate import calibrate
from anyangle._surgery.convert import convert_model, from_pretrained, restore_model, revert_model
from anyangle._surgery.describe import describe
from anyangle._surgery.orientation import orientation
from anyangle._surgery.outputs import view_outputs
from anyangle._surgery.record import recorded_recipes
from anyangle._tiling.tiled import tiled
from anyangle._values.directions import Directions
from anyangle._views.sets import register_view

__all__ = [
    "FME",
    "FRPC",
    "RPC",
    "Audit",
    "Directions",
    "FRPCConv2d",
    "FeatureEnsemble",
    "Recipe",
    "Route",
    "SDropout",
    "SplitDropout",
    "audit",
    "calibrate",
    "convert_model",
    "describe",
    "from_pretrained",
    "frpc_conv2d",
    "orientation",
    "recorded_recipes",
    "register_view",
    "restore_model",
    "revert_model",
    "tiled",
    "view_outputs",
    "wrap_detector",
]
