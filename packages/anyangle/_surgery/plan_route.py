"""How `Route` takes over a host's methods."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from anyangle import _hosts
from anyangle._checks import check_images
from anyangle._ensemble.batches import check_one_map, for_rows
from anyangle._ensemble.layer import build_ensemble
from anyangle._ensemble.merge import Ensemble
from anyangle._recipes import Route
from anyangle._route.running import TIE, Run, near_best
from anyangle._surgery import backbone
from anyangle._surgery.entries import Call, Entry, entry_edits
from anyangle._surgery.plan import Edit, Plan, in_fast_layouts, promise_of
from anyangle._surgery.router_holder import HoldsRouter, router_of
from anyangle._surgery.stand_ins import without_entries
from anyangle._surgery.structure import Modules


def plan_route(modules: Modules, recipe: Route) -> Plan:
    model = modules[""]
    if backbone.bottom_up_networks(modules):
        raise ValueError("In Detectron2, route the whole model: anyangle_detectron2.wrap_detector(model, Route()).")
    is_extractor = _hosts.is_a(model, _hosts.FEATURE_EXTRACTORS)
    gives_maps = getattr(model, "output_fmt", "NCHW") == "NCHW"
    if is_extractor and not gives_maps:
        raise ValueError(f"Route needs channels-first maps, and this {type(model).__name__} gives {model.output_fmt}.")
    if recipe.by == "confidence" and (is_extractor or getattr(model, "num_classes", None) == 0):
        raise ValueError("Route(by='confidence') needs class scores, and this model gives features. Use Route().")
    if recipe.by == "router" and sum(isinstance(module, nn.Conv2d) for module in modules.values()) < 2:
        raise ValueError(
            f"The router reads convolutional maps, and this {type(model).__name__} has too few. "
            "Use Route(by='confidence')."
        )
    ensemble = build_ensemble(
        str(recipe.views), "mean", recipe.align, "centre" if is_extractor else "none", recipe.directions
    )

    entry = Routed(in_fast_layouts(ensemble, model), recipe.by, gives_maps)
    methods = ["forward", "forward_features", "forward_intermediates"]
    entries: dict[str, Entry] = dict.fromkeys(methods if _hosts.is_a(model, _hosts.TIMM) else methods[:1], entry)
    edits = entry_edits("", model, entries) + [Edit("", HoldsRouter, recipe)] * (recipe.by == "router")
    detail = f"the best of {len(ensemble.views)} views ({recipe.views}) by {recipe.by}, align={ensemble.align}"
    return Plan(recipe, edits, [("whole model", detail)], promise_of(ensemble))


@dataclass(frozen=True)
class Routed:
    ensemble: Ensemble
    by: str
    gives_maps: bool
    """Whether the model's features are channels-first, so that they can be reversed."""

    @torch._disable_dynamo  # The views that run depend on the data.
    def __call__(self, call: Call) -> Any:
        if torch.compiler.is_exporting():
            raise RuntimeError("A routed model cannot be exported: which views run depends on the data. Use FME.")
        check_images(call.input)
        check_one_map(call.model, call.args, call.kwargs)
        if call.method != "forward" and not self.gives_maps:
            raise ValueError(f"Route cannot reverse the {call.model.output_fmt} maps of {call.method}.")
        router = router_of(call.model) if self.by == "router" else None
        # timm's forward calls forward_features, which must not route again.
        is_nested = call.method == "forward" and _hosts.is_a(call.model, _hosts.TIMM)
        method = without_entries(call.model).forward if is_nested else call.host_method
        if not len(call.input):
            return method(call.input, *call.args, **call.kwargs)

        def network(batch: Tensor, rows: Tensor) -> Any:
            args, kwargs = for_rows((call.args, call.kwargs), rows, len(call.input))
            return method(batch, *args, **kwargs)

        ensemble = self.ensemble if call.method == "forward" else replace(self.ensemble, directions=())
        run = Run(ensemble, network, call.input, call.model)
        if router is not None:
            return run.on_views(near_best(router(call.input), router.settings.margin))
        if call.method == "forward":
            return run.on_surest_views()
        return run.on_views(near_best(self.sureness(call.model, call.input), TIE))

    @torch.no_grad()
    def sureness(self, model: nn.Module, images: Tensor) -> Tensor:
        plain = without_entries(model)
        return Run(self.ensemble, lambda batch, rows: plain.forward(batch), images, model).sureness()
