"""The mixin of a converted model: it knows its plans, writes their record, and checks a checkpoint's."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from anyangle import _hosts
from anyangle._conv.layer import KINDS_KEY, PoolsFilters, check_kinds
from anyangle._grafts import Graft
from anyangle._recipes import Recipe
from anyangle._surgery.plan import Plan
from anyangle._surgery.record import RECORD_KEY, Record, differences
from anyangle._surgery.structure import qualified
from anyangle._tensors import device_of

Plans = dict[type[Recipe], Plan]
"""One for each kind of recipe."""

_FIXED_LENGTH = 16384


class Converted(Graft):
    anyangle_record: Tensor
    _anyangle_plans: Plans

    @staticmethod
    def attach(module: Any, settings: Plans) -> None:
        module._anyangle_plans = settings
        device = device_of(itertools.chain(module.parameters(), module.buffers()))
        module.register_buffer(RECORD_KEY, module._record_on(device))
        # timm saves the architecture's name, and rebuilds a plain model unless that leads back to us.
        cfg = getattr(module, "pretrained_cfg", None)
        architecture = cfg.get("architecture") if isinstance(cfg, dict) else None
        module._anyangle_architecture = architecture
        if architecture:
            _name_architecture(module, _hosts.SAVED_ARCHITECTURE.format(architecture))

    @staticmethod
    def detach(module: Any) -> None:
        if module._anyangle_architecture:
            _name_architecture(module, module._anyangle_architecture)
        if remembered := getattr(module, "_model_args", None):
            module._model_args = {k: v for k, v in remembered.items() if not _hosts.matches(k, _hosts.TIMM_OPTIONS)}
        del module._anyangle_plans, module._anyangle_architecture, module.anyangle_record

    def _record(self) -> Record:
        plans = self._anyangle_plans.values()
        rates = {name: rate for plan in plans for name, rate in plan.rates.items()}
        return Record(tuple(plan.recipe for plan in plans), rates)

    def _record_on(self, device: torch.device) -> Tensor:
        # Detectron2's checkpointer drops a key whose shape differs, and a record that disagrees must reach us.
        return self._record().to_tensor(device, _FIXED_LENGTH if _hosts.is_a(self, _hosts.DETECTRON2) else 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        was_meta = self.anyangle_record.is_meta
        result = super()._apply(fn, *args, **kwargs)
        if was_meta:  # `to_empty` leaves any bytes in it.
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
            if found := differences(Record.from_tensor(state_dict[key]).recipes, self._record().recipes):
                raise RuntimeError(
                    f"The checkpoint was saved with other recipes: {'; '.join(found)}. "
                    "restore_model(model, state_dict) converts a model as its checkpoint records."
                )
            self._check_layers(state_dict, prefix)
        # With assign=True this becomes the buffer, so it goes where the weights will be.
        is_meta = self.anyangle_record.is_meta
        device = device_of(state_dict.values()) if is_meta else self.anyangle_record.device
        state_dict[key] = self._record_on(device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_layers(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, PoolsFilters):
                key = prefix + qualified(name, KINDS_KEY)
                if key in state_dict:
                    check_kinds(key, state_dict[key], layer, layer._anyangle_choice)
                elif prefix + qualified(name, "weight") in state_dict:
                    raise RuntimeError(f"The checkpoint is converted, but lacks {key!r}, its choice of filters.")


def _name_architecture(model: Any, name: str) -> None:
    model.pretrained_cfg = model.default_cfg = {**model.pretrained_cfg, "architecture": name}


def converted_within(model: nn.Module) -> dict[str, Converted]:
    """The converted models in a module, by name, so that wrappers such as DDP need no unwrapping."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module, not a {type(model).__name__}.")
    return {name: module for name, module in model.named_modules() if isinstance(module, Converted)}
