"""The mixin of a converted model. It holds the plans, confirms new kinds of call, and keeps the record."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._grafts import ENTRIES, Call, Graft
from anyangle._recipes import FME, KINDS, Route, kind_of
from anyangle._surgery.apply import apply
from anyangle._surgery.confirm import confirm
from anyangle._surgery.cover import Cover
from anyangle._surgery.plan import Plans, views_plan
from anyangle._surgery.plan_views import plan_views, signature_of
from anyangle._surgery.record import RECORD_KEY, Record
from anyangle._surgery.resolve import resolve
from anyangle._surgery.restoring import check_pooled_layers, recorded_plans
from anyangle._tensors import device_of
from anyangle._trials.forms import Form, call_key, outputs_key
from anyangle._trials.twin import Unrunnable
from anyangle._values.inputs import Inputs, Signature

_CONFIRMING = threading.RLock()


class Converted(Graft):
    anyangle_record: Tensor
    _anyangle_plans: Plans
    _anyangle_is_settled: bool
    """Whether its outputs have been used, or a checkpoint loaded. From then on the ensemble stays where it is."""

    @staticmethod
    def attach(module: Any, settings: None) -> None:
        module._anyangle_plans, module._anyangle_is_settled = {}, False
        device = device_of(itertools.chain(module.parameters(), module.buffers()))
        module.register_buffer(RECORD_KEY, module._record_on(device))

    @staticmethod
    def detach(module: Any) -> None:
        del module._anyangle_plans, module._anyangle_is_settled, module.anyangle_record

    def _install(self, plans: Plans) -> None:
        with torch.inference_mode(False):
            apply(self, self._anyangle_plans, plans)
        self._anyangle_plans = {kind: plans[kind] for kind in KINDS if kind in plans}
        self.anyangle_record = self._record_on(self.anyangle_record.device)

    @torch._disable_dynamo
    def _confirm_and_call(self, call: Call, inputs: Inputs) -> Any:
        if torch.compiler.is_exporting() or getattr(self, "_is_replica", False):
            raise RuntimeError(
                "No run has confirmed this kind of call yet, and none can during an export or under DataParallel. "
                "Call the model itself once first, or give convert_model an example."
            )
        with _CONFIRMING:
            plan: Any = views_plan(self._anyangle_plans)
            cover, form, failure = plan.cover, Form(inputs), None
            is_open = cover.is_pending or not (self._anyangle_is_settled or cover.seen is None)
            if call.method == "forward":
                covers = resolve(dict(self.named_modules()), plan.recipe) if is_open else [cover]
                covers = [replace(each, threshold=cover.threshold) for each in covers]
            else:  # A method that the backbone's ensemble does not cover gets its own.
                covers = [cover, replace(cover, methods=(*cover.methods, call.method))]
            try:
                cover = confirm(self, plan.recipe, covers, form, call.method, self.training)
                self._set_cover(cover, form if call.method == "forward" and form.is_plain else None)
            except Unrunnable as error:
                failure = error  # If the input is at fault, the model's own error says so best.
            outputs = vars(self)[ENTRIES][call.method].entry(call)
            if failure or (cover.seen is not None and outputs_key(call.method, outputs) not in cover.seen):
                if not cover.is_around(call.method):
                    why = failure or "a copy of the model gave other outputs"
                    raise ValueError(f"Cannot confirm that this call is exact: {why}. Convert with FME(whole=True).")
                keys = call_key(call.method, inputs), outputs_key(call.method, outputs)
                self._set_cover(replace(cover, seen=None if cover.seen is None else (*cover.seen, *keys)), None)
            self._anyangle_is_settled |= call.method == "forward"
            return outputs

    def _set_cover(self, cover: Cover, form: Form | None) -> None:
        old: Any = views_plan(self._anyangle_plans)
        new = plan_views(dict(self.named_modules()), old.recipe, cover)
        form = form if form and (old.form is None or old.form.is_made_up) else old.form
        self._install(self._anyangle_plans | {kind_of(old.recipe): replace(new, asked=old.asked, form=form)})

    def _record_on(self, device: torch.device) -> Tensor:
        return Record.of(self._anyangle_plans).to_tensor(device)

    def _differences(self, record: Record) -> list[str]:
        asked = [plan.asked for plan in self._anyangle_plans.values()]
        return record.differences(filter(None, asked), may_add=None in asked)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        was_meta = self.anyangle_record.is_meta
        result = super()._apply(fn, *args, **kwargs)
        if was_meta or self.anyangle_record.dtype != torch.uint8:  # `to_empty` leaves any bytes, and `type` casts.
            self.anyangle_record = self._record_on(self.anyangle_record.device)
        return result

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # `AveragedModel` may have rounded the buffer's bytes down. Tracers want the buffer.
            destination[prefix + RECORD_KEY] = self._record_on(self.anyangle_record.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The model loads before its layers, so a refusal here leaves every weight as it was."""
        key = prefix + RECORD_KEY
        if key in state_dict and not state_dict[key].is_meta:
            self._adopt(Record.from_tensor(state_dict[key]), state_dict, prefix)
        # With assign=True this becomes the buffer, so it goes where the weights will be.
        is_meta = self.anyangle_record.is_meta
        state_dict[key] = self._record_on(device_of(state_dict.values()) if is_meta else self.anyangle_record.device)
        if self.anyangle_record.shape != state_dict[key].shape:
            self.anyangle_record = state_dict[key].clone()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _adopt(self, record: Record, state_dict: dict[str, Any], prefix: str) -> None:
        """What the user left open, the checkpoint decides. What the user stated must match."""
        if found := self._differences(record):
            raise RuntimeError(
                f"The checkpoint was saved with other recipes: {'; '.join(found)}. "
                "restore_model(model, state_dict) converts a model as its checkpoint records."
            )
        modules, own = dict(self.named_modules()), self._anyangle_plans
        plans = recorded_plans(modules, record, state_dict, prefix)
        check_pooled_layers(modules, plans, state_dict, prefix)
        for kind, saved in plans.items():
            has_news = saved.cover is not None and not saved.cover.is_pending
            if (mine := own.get(kind)) is None:
                plans[kind] = replace(saved, asked=None)
            elif (mine.recipe, mine.layers) == (saved.recipe, saved.layers) and not has_news:
                plans[kind] = mine
            else:
                plans[kind] = replace(saved, asked=mine.asked, form=mine.form)
        self._install(plans)
        self._anyangle_is_settled |= not (record.cover and record.cover.is_pending)


def record_differences(model: nn.Module | None, record: Tensor) -> list[str]:
    """Where a checkpoint's record contradicts a model, which may be a plain one."""
    saved = Record.from_tensor(record)
    return model._differences(saved) if isinstance(model, Converted) else saved.differences(())


def route_of(model: Converted) -> Any:
    return model._anyangle_plans[Route].recipe if Route in model._anyangle_plans else None


def forward_signature(model: nn.Module) -> Signature:
    """With what the recipe says about the arguments."""
    plan = views_plan_of(model)
    return signature_of(model, "forward", plan.recipe if plan else FME())


def converted_within(model: nn.Module) -> dict[str, Converted]:
    """The converted models in a module, by name, so that wrappers such as DDP need no unwrapping."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module, not a {type(model).__name__}.")
    return {name: module for name, module in model.named_modules() if isinstance(module, Converted)}


def views_plan_of(model: object) -> Any:
    """The plan of its `FME` or `Route`, or None."""
    return views_plan(model._anyangle_plans) if isinstance(model, Converted) else None
