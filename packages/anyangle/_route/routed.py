"""The entry that routes a host's method."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._engine.choosing import TIE, chosen_views, near_best, sureness, surest_views
from anyangle._engine.run import Engine, Run
from anyangle._grafts import Call
from anyangle._rerouting.entries import run_of, unchanged
from anyangle._rerouting.stand_ins import call_plain
from anyangle._route.holder import router_of
from anyangle._values.inputs import Inputs


@dataclass(frozen=True)
class Routed:
    engine: Engine
    by: str
    scoring: Engine
    """That of `forward`, whose class scores say how sure a view is."""

    @torch._disable_dynamo  # The views that run depend on the data.
    def __call__(self, call: Call) -> Any:
        if torch.compiler.is_exporting():
            raise RuntimeError("A routed model cannot be exported: which views run depends on the data. Use FME.")
        run = run_of(call, self.engine)
        router = router_of(call.model) if self.by == "router" else None
        if not run.inputs.count:
            return unchanged(call)
        if router is not None:
            return chosen_views(run, near_best(router(run.inputs), router.settings.margin))
        if call.method == "forward":
            return surest_views(run)
        images = Inputs((run.inputs.images,), {}, self.scoring.signature)
        return chosen_views(run, near_best(model_sureness(call.model, self.scoring, images), TIE))


@torch.no_grad()
def model_sureness(model: nn.Module, engine: Engine, inputs: Inputs) -> Tensor:
    return sureness(Run(engine, functools.partial(call_plain, model, "forward"), inputs, model))
