"""The names that integrations and the command build on. docs/extending.md says what each is for."""

from anyangle._audit.control import control_image
from anyangle._audit.result import Cost, Curve, WorstImage
from anyangle._audit.scores import IGNORED, first_logits, logits_in, mean_ratio, overlaps
from anyangle._audit.sweep import Sweep, check_angles
from anyangle._checks import check_choice, check_fraction, listing
from anyangle._conv.layer import KINDS_KEY
from anyangle._detect.running import objects_in
from anyangle._detect.settings import Settings as WrapperSettings
from anyangle._detect.wrap import unwrap, wrap_as
from anyangle._dropout.branches import mean_of
from anyangle._dropout.layer import MOST_SPLITS
from anyangle._engine.choosing import TIE, near_best
from anyangle._engine.content import content_scores
from anyangle._engine.frames import own_frame
from anyangle._engine.run import Engine, Run
from anyangle._grafts import Graft, graft, has_graft, host_class, ungraft
from anyangle._hosts import takes_any_layout, trains_in_any_layout
from anyangle._hosts.base import WRAPPER_KEY
from anyangle._hosts.detectors.detectron2 import Detectron2Detectors, bottom_up_networks
from anyangle._hosts.timm import has_filters_to_turn
from anyangle._objects.values import Objects
from anyangle._operations import count_operations
from anyangle._pictures import in_8_bits, stored_turn, upright
from anyangle._recipes import kind_of
from anyangle._rerouting.one_view import one_view
from anyangle._route.fit import MOST_IMAGES
from anyangle._route.holder import HoldsRouter, has_router, router_of, summarise_router
from anyangle._route.router import turn_probabilities
from anyangle._structure import matches
from anyangle._surgery.converted import record_differences
from anyangle._surgery.outputs import exact_frames, is_mean_of_views
from anyangle._surgery.record import RECORD_KEY, differences
from anyangle._tensors import Pair
from anyangle._tiling.grid import Tiles
from anyangle._tiling.maps import blended_blocks
from anyangle._tiling.objects import SceneObjects, scene_objects
from anyangle._values.inputs import Inputs
from anyangle._values.nests import Turnable
from anyangle._views.boxes import box_corners, box_ious, enclosing_boxes, move_boxes
from anyangle._views.grids import GridTracer, size_of, spanning
from anyangle._views.points import inverse, move_points
from anyangle._views.sets import View, parse_views, turned, views_name
from anyangle._views.warp import apply_view, resample, resized, scaled_size, size_in_view, turn_maps

__all__ = [
    "IGNORED",
    "KINDS_KEY",
    "MOST_IMAGES",
    "MOST_SPLITS",
    "RECORD_KEY",
    "TIE",
    "WRAPPER_KEY",
    "Cost",
    "Curve",
    "Detectron2Detectors",
    "Engine",
    "Graft",
    "GridTracer",
    "HoldsRouter",
    "Inputs",
    "Objects",
    "Pair",
    "Run",
    "SceneObjects",
    "Sweep",
    "Tiles",
    "Turnable",
    "View",
    "WorstImage",
    "WrapperSettings",
    "apply_view",
    "blended_blocks",
    "bottom_up_networks",
    "box_corners",
    "box_ious",
    "check_angles",
    "check_choice",
    "check_fraction",
    "content_scores",
    "control_image",
    "count_operations",
    "differences",
    "enclosing_boxes",
    "exact_frames",
    "first_logits",
    "graft",
    "has_filters_to_turn",
    "has_graft",
    "has_router",
    "host_class",
    "in_8_bits",
    "inverse",
    "is_mean_of_views",
    "kind_of",
    "listing",
    "logits_in",
    "matches",
    "mean_of",
    "mean_ratio",
    "move_boxes",
    "move_points",
    "near_best",
    "objects_in",
    "one_view",
    "overlaps",
    "own_frame",
    "parse_views",
    "record_differences",
    "resample",
    "resized",
    "router_of",
    "scaled_size",
    "scene_objects",
    "size_in_view",
    "size_of",
    "spanning",
    "stored_turn",
    "summarise_router",
    "takes_any_layout",
    "trains_in_any_layout",
    "turn_maps",
    "turn_probabilities",
    "turned",
    "ungraft",
    "unwrap",
    "upright",
    "views_name",
    "wrap_as",
]
