"""Holding back a call of a kind that no run has confirmed yet."""

import contextlib
from dataclasses import dataclass
from typing import Any

from anyangle._engine.run import UnreadOutput
from anyangle._grafts import ENTRIES, Call, Entry
from anyangle._trials.forms import call_key, outputs_key, sized_key
from anyangle._values.inputs import Inputs, Signature


@dataclass(frozen=True)
class Watched:
    entry: Entry
    signature: Signature
    seen: tuple[str, ...] | None
    """None for a model that needs a run only if an output of no known layout turns up."""
    on: str
    """The child that holds the ensemble. The user may put another in its place."""

    def __call__(self, call: Call) -> Any:
        model: Any = call.model
        if self.seen is None or self.has_seen(call):
            with contextlib.suppress(UnreadOutput):
                outputs = self.entry(call)
                if self.seen is None:
                    return outputs
                if outputs_key(call.method, outputs) in self.seen:
                    if not model._anyangle_is_settled:
                        model._anyangle_is_settled = True
                    return outputs
        return model._confirm_and_call(call, Inputs(call.args, call.kwargs, self.signature))

    def has_seen(self, call: Call) -> bool:
        inputs, seen = Inputs(call.args, call.kwargs, self.signature), self.seen or ()
        key = call_key(call.method, inputs)
        return hasattr(call.model.get_submodule(self.on), ENTRIES) and (
            key in seen or sized_key(key, inputs.size) in seen
        )
