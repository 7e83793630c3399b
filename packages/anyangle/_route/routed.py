"""The entry that routes a host's method."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame

from anyangle._engine.agreement import agreeing_views, class_scores, traced_agreement
from anyangle._engine.choosing import TIE, in_order, mean_of_chosen, near_best, pieces_for, sureness
from anyangle._engine.content import content_scores
from anyangle._engine.run import Engine, Piece, Run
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
    threshold: float | None = None
    """For agreement, once it is calibrated."""

    def __call__(self, call: Call) -> Any:
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return self._with_compiled_host(call)
        return self._routed(call, is_compiled=False)

    @torch._disable_dynamo(recursive=False)
    def _with_compiled_host(self, call: Call) -> Any:
        """Which views run depends on the data. So the compiler sits out the choosing, and gets the host's passes."""
        compiler = set_eval_frame(None)
        try:
            return self._routed(call._replace(host_method=functools.partial(_under, compiler, call.host_method)), True)
        finally:
            set_eval_frame(compiler)

    def _routed(self, call: Call, is_compiled: bool) -> Any:
        run = run_of(call, self.engine)
        run.may_pack = not is_compiled
        router = router_of(call.model) if self.by == "router" else None
        if run.inputs.count == 0:
            return unchanged(call)
        if router is not None:
            chosen = router.chosen(run.inputs)
        elif self.by == "content" or (self.by == "agreement" and call.model.training):
            chosen = near_best(content_scores(run.inputs, self.engine.views), TIE)
        elif call.method != "forward":
            with torch.no_grad():
                images = Inputs((run.inputs.images,), {}, self.scoring.signature)
                _, chosen = self._by_outputs(plain_run(call.model, self.scoring, images))
        elif self.by == "agreement" and torch.compiler.is_exporting():
            return traced_agreement(run, self.threshold)
        else:
            return mean_of_chosen(run, *self._by_outputs(run))
        pieces = pieces_for(run, chosen)
        if self.by == "agreement" and call.method == "forward":  # In training, so that eval holds no surprise.
            class_scores(run, pieces[0])
        return mean_of_chosen(run, pieces, chosen)

    def _by_outputs(self, run: Run) -> tuple[list[Piece], Tensor]:
        if self.by == "agreement":
            return agreeing_views(run, self.threshold)
        pieces = in_order(run)
        return pieces, near_best(sureness(run, pieces), TIE)


def _under(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(before)


def plain_run(model: nn.Module, engine: Engine, inputs: Inputs) -> Run:
    return Run(engine, functools.partial(call_plain, model, "forward"), inputs, model)
