"""Converting a model in place, and taking the conversion back."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, fx, nn

from anyangle._checks import listing
from anyangle._detect.settings import Settings
from anyangle._detect.wrap import unwrap, wrap_as
from anyangle._grafts import ENTRIES, graft, ungraft
from anyangle._hosts import HOSTS, refresh_host_grafts
from anyangle._hosts.base import WRAPPER_KEY
from anyangle._recipes import FME, FRPC, Recipe, Route, SDropout, kind_of
from anyangle._structure import Modules
from anyangle._surgery.confirm import confirm_at_once
from anyangle._surgery.converted import Converted, converted_within
from anyangle._surgery.plan import Plans, views_plan
from anyangle._surgery.plan_dropout import head_can_split, plan_dropout
from anyangle._surgery.plan_frpc import eligible_layers, plan_frpc
from anyangle._surgery.plan_views import plan_views
from anyangle._surgery.record import RECORD_KEY, Record
from anyangle._surgery.resolve import resolve
from anyangle._surgery.restoring import check_fit, recorded_plans


def convert_model[Model: nn.Module](model: Model, *recipes: Recipe, example: Any = None) -> Model:
    """Apply recipes to a model in place, and return it. On an error, the model stays as it was.

    Without recipes it applies `FME()`, and `FRPC()` and `SDropout()` where the model has layers for them. A recipe
    replaces an earlier one of its kind. The model keeps its class, its module names and its keys, and gains no
    parameter.

    Args:
        example: Images, a tuple of arguments or a dict of keywords, for the run that confirms an `FME` or a
            `Route`. Without one an input is made up. Where that fails, the first call confirms.

    >>> import torch
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    >>> model = convert_model(model, FME()).eval()
    >>> images = torch.rand(1, 3, 9, 14)
    >>> torch.allclose(model(images), model(images.rot90(1, (2, 3))), atol=1e-6)
    True
    """
    modules = _modules_to_convert(model)
    if isinstance(model, fx.GraphModule):
        raise TypeError(
            "A torch.fx module rewrites its own class, and would drop the conversion. Convert nn.Sequential(model)."
        )
    plans = _plans_that_stay(model, recipes)
    for recipe in recipes or _default_recipes(modules, plans):
        if isinstance(recipe, FME | Route):
            covers = resolve(modules, recipe)
            cover, form = confirm_at_once(model, recipe, covers, example)
            if (earlier := plans.get(Route)) and earlier.cover and earlier.recipe == recipe:
                cover = replace(cover, threshold=earlier.cover.threshold)
            plan = replace(plan_views(modules, recipe, cover), form=form)
        elif isinstance(recipe, FRPC):
            plan = plan_frpc(modules, recipe)
        elif isinstance(recipe, SDropout):
            plan = plan_dropout(modules, recipe, saved_rates={})
        plans[kind_of(recipe)] = replace(plan, asked=recipe if recipes else None)
    _apply_and_record(modules, plans)
    return model


def _apply_and_record(modules: Modules, plans: Plans) -> None:
    model: Any = modules[""]
    for kind, plan in plans.items():
        for name, part, _ in plan.edits:
            method = part if isinstance(part, str) else "forward" * ("forward" in vars(part))
            if method in vars(modules.get(name, nn.Module())):
                raise ValueError(
                    f"The {method} of {name or 'the model'!r} was replaced on the instance, and would bypass "
                    f"{kind.__name__}. Convert the model before the tool that did that."
                )
    if not isinstance(model, Converted):
        graft(model, Converted, None)
    if views_plan(plans) is not views_plan(model._anyangle_plans):
        model._anyangle_is_settled = False
    model._install(plans)
    refresh_host_grafts(model)
    if not plans:
        ungraft(model, Converted)


def revert_model[Model: nn.Module](model: Model) -> Model:
    """Undo `convert_model` and `wrap_detector` in place. Weights stay as they are, and a plain model is left alone."""
    for converted in converted_within(model).values():
        _apply_and_record({"": converted}, {})
    for module in model.modules():
        unwrap(module)
    return model


def restore_model[Model: nn.Module](model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Convert a model as a checkpoint records, and load that strictly. On an error, it stays as it was."""
    modules = _modules_to_convert(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, not a {type(state_dict).__name__}. Load the file first.")
    record = Record.from_tensor(state_dict[RECORD_KEY]) if RECORD_KEY in state_dict else Record()
    plans = recorded_plans(modules, record, state_dict)
    check_fit(modules, plans, state_dict)
    _apply_and_record(modules, plans)
    # Copying into the meta device would drop the values without a word.
    model.load_state_dict(state_dict, assign=any(parameter.is_meta for parameter in model.parameters()))
    return model


def from_pretrained(folder: str | os.PathLike[str]) -> nn.Module:
    """Open what `save_pretrained` wrote for a Hugging Face or smp model, converted as it was and in eval mode."""
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    for host in HOSTS:
        if opened := host.open_folder(Path(folder), config):
            model, state = opened
            # A part may have been converted on its own, as a detector's backbone is.
            for prefix in [key.removesuffix(RECORD_KEY) for key in state if key.endswith(RECORD_KEY)]:
                part = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
                restore_model(model.get_submodule(prefix.removesuffix(".")), part)
            if WRAPPER_KEY in config:
                wrap_as(model, Settings.from_dict(config[WRAPPER_KEY]))
            model.load_state_dict(state)
            return model.eval()
    raise ValueError(
        f"{folder} holds no model of transformers or segmentation_models_pytorch. "
        "For timm's, import anyangle_timm and call timm.create_model('local-dir:FOLDER', pretrained=True)."
    )


def _modules_to_convert(model: nn.Module) -> Modules:
    if nested := [name for name in converted_within(model) if name]:
        raise ValueError(f"{listing(nested)} inside this model is converted already. Convert that part, or revert it.")
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    if isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        raise TypeError(f"Convert the model before wrapping or compiling it: this is a {type(model).__name__}.")
    modules = dict(model.named_modules())
    if not isinstance(model, Converted) and (taken := [name for name in modules if hasattr(modules[name], ENTRIES)]):
        raise ValueError(f"{listing(taken)} holds the ensemble of another model. Call revert_model on that one first.")
    return modules


def _plans_that_stay(model: nn.Module, recipes: Sequence[Recipe]) -> Plans:
    kinds = [kind_of(recipe) for recipe in recipes]
    for kind in kinds:
        if len(same := [str(recipe) for recipe in recipes if kind_of(recipe) is kind]) > 1:
            raise ValueError(f"A model takes one {kind.__name__}, but got {' and '.join(same)}.")
    plans = dict(model._anyangle_plans) if isinstance(model, Converted) else {}
    if (earlier := views_plan(plans)) and earlier.asked is None and {FME, Route} & {*kinds}:
        del plans[kind_of(earlier.recipe)]
    if {FME, Route} <= {*plans, *kinds}:
        raise ValueError("FME and Route are alternatives, and a model takes one. To change over, call revert_model.")
    return plans


def _default_recipes(modules: Modules, plans: Plans) -> list[Recipe]:
    suits = {
        FME(): Route not in plans,
        FRPC(): bool(eligible_layers(modules, FRPC())),
        SDropout(): head_can_split(modules),
    }
    return [recipe for recipe, is_due in suits.items() if is_due and kind_of(recipe) not in plans]
