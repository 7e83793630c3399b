"""Make the vision model you already have rotation-proof with one call."""

from anyangle._audit.measure import audit
from anyangle._audit.result import Audit
from anyangle._conv.functional import frpc_conv2d
from anyangle._conv.layer import FRPCConv2d
from anyangle._dropout.layer import SplitDropout
from anyangle._ensemble.directions import Directions
from anyangle._ensemble.layer import FeatureEnsemble
from anyangle._ensemble.views import register_view
from anyangle._recipes import FME, FRPC, RPC, Recipe, Route, SDropout
from anyangle._surgery.calibrate import calibrate
from anyangle._surgery.convert import convert_model, restore_model, revert_model
from anyangle._surgery.describe import describe
from anyangle._surgery.orientation import orientation
from anyangle._surgery.record import recorded_recipes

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
    "frpc_conv2d",
    "orientation",
    "recorded_recipes",
    "register_view",
    "restore_model",
    "revert_model",
]
