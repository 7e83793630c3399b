"""The names that integrations and the command build on. docs/extending.md says what each is for."""

from anyangle._audit.measure import check_angles
from anyangle._audit.result import WorstImage
from anyangle._checks import check_choice, check_fraction, listing
from anyangle._conv.layer import KINDS_KEY
from anyangle._dropout.branches import mean_of
from anyangle._dropout.layer import MOST_SPLITS
from anyangle._engine.choosing import TIE, near_best
from anyangle._engine.content import content_scores
from anyangle._engine.run import Engine, Run
from anyangle._grafts import Graft, graft, has_graft, host_class, ungraft
from anyangle._hosts import trains_in_any_layout
from anyangle._hosts.detectron2 import bottom_up_networks
from anyangle._hosts.timm import has_filters_to_turn
from anyangle._pictures import in_8_bits, upright
from anyangle._recipes import kind_of
from anyangle._route.fit import MOST_IMAGES
from anyangle._route.holder import HoldsRouter, has_router, router_of, summarise_router
from anyangle._structure import matches
from anyangle._surgery.converted import record_differences
from anyangle._surgery.record import RECORD_KEY, differences
from anyangle._tensors import Pair
from anyangle._values.inputs import Inputs, Turnable
from anyangle._views.grids import GridTracer, size_of, spanning
from anyangle._views.points import inverse, move_points
from anyangle._views.sets import View, parse_views, turned, views_name
from anyangle._views.warp import apply_view, resample, scaled_size, size_in_view

__all__ = [
    "KINDS_KEY",
    "MOST_IMAGES",
    "MOST_SPLITS",
    "RECORD_KEY",
    "TIE",
    "Engine",
    "Graft",
    "GridTracer",
    "HoldsRouter",
    "Inputs",
    "Pair",
    "Run",
    "Turnable",
    "View",
    "WorstImage",
    "apply_view",
    "bottom_up_networks",
    "check_angles",
    "check_choice",
    "check_fraction",
    "content_scores",
    "differences",
    "graft",
    "has_filters_to_turn",
    "has_graft",
    "has_router",
    "host_class",
    "in_8_bits",
    "inverse",
    "kind_of",
    "listing",
    "matches",
    "mean_of",
    "move_points",
    "near_best",
    "parse_views",
    "record_differences",
    "resample",
    "router_of",
    "scaled_size",
    "size_in_view",
    "size_of",
    "spanning",
    "summarise_router",
    "trains_in_any_layout",
    "turned",
    "ungraft",
    "upright",
    "views_name",
]
