"""Converting a model in place, and taking the conversion back."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from anyangle._checks import listing
from anyangle._conv.layer import KINDS_KEY, PoolsFilters, check_kinds
from anyangle._grafts import graft, has_graft, ungraft
from anyangle._recipes import FME, FRPC, KINDS, Recipe, Route, SDropout, kind_of
from anyangle._surgery.converted import Converted, Plans, converted_within
from anyangle._surgery.norms import undo_calibration
from anyangle._surgery.plan import Plan, undo_edits
from anyangle._surgery.plan_dropout import head_drops_out, plan_dropout
from anyangle._surgery.plan_fme import plan_fme
from anyangle._surgery.plan_frpc import plan_frpc
from anyangle._surgery.plan_route import plan_route
from anyangle._surgery.record import RECORD_KEY, Record
from anyangle._surgery.router_holder import ROUTER_PREFIX, load_router, router_tensors
from anyangle._surgery.structure import Modules, qualified

Model = TypeVar("Model", bound=nn.Module)


def convert_model[Model: nn.Module](model: Model, *recipes: Recipe) -> Model:
    """Apply recipes to a model in place, and return it. On an error, the model stays as it was.

    Without recipes it applies `FRPC()`, and `SDropout()` if the head drops out. A recipe replaces an earlier
    one of its kind. The model keeps its class, its module names and its keys, and gains no parameter.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    >>> model = convert_model(model, FME()).eval()
    >>> images = torch.rand(1, 3, 9, 14)
    >>> torch.allclose(model(images), model(images.rot90(1, (2, 3))), atol=1e-6)
    True
    """
    modules = _modules_to_convert(model)
    if not recipes:
        recipes = (FRPC(), SDropout()) if head_drops_out(modules) else (FRPC(),)
    _install(model, _current_plans(model) | _plan(modules, recipes, saved_rates={}))
    return model


def revert_model[Model: nn.Module](model: Model) -> Model:
    """Undo `convert_model` in place. Weights stay as they are, and a plain model is left alone."""
    for converted in converted_within(model).values():
        _install(converted, {})
    return model


def restore_model[Model: nn.Module](model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Convert a model as a checkpoint records, and load that strictly. On an error, it stays as it was."""
    modules = _modules_to_convert(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, not a {type(state_dict).__name__}. Load the file first.")
    record = Record.from_tensor(state_dict[RECORD_KEY]) if RECORD_KEY in state_dict else Record((), {})
    plans = _plan(modules, record.recipes, record.rates)
    _check_fit(modules, plans, state_dict)
    _install(model, plans)
    # Copying into the meta device would drop the values without a word.
    model.load_state_dict(state_dict, assign=any(parameter.is_meta for parameter in model.parameters()))
    return model


def _modules_to_convert(model: nn.Module) -> Modules:
    if nested := [name for name in converted_within(model) if name]:
        raise ValueError(f"{listing(nested)} inside this model is converted already. Convert that part, or revert it.")
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    if isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        raise TypeError(f"Convert the model before wrapping or compiling it: this is a {type(model).__name__}.")
    return dict(model.named_modules())


def _current_plans(model: nn.Module) -> Plans:
    return model._anyangle_plans if isinstance(model, Converted) else {}


def _plan(modules: Modules, recipes: Iterable[Recipe], saved_rates: Mapping[str, float]) -> Plans:
    plans: Plans = {}
    for recipe in recipes:
        kind = kind_of(recipe)
        if kind in plans:
            raise ValueError(f"A model takes one {kind.__name__}, but got {plans[kind].recipe} and {recipe}.")
        if isinstance(recipe, FME):
            plans[kind] = plan_fme(modules, recipe)
        elif isinstance(recipe, FRPC):
            plans[kind] = plan_frpc(modules, recipe)
        elif isinstance(recipe, Route):
            plans[kind] = plan_route(modules, recipe)
        elif isinstance(recipe, SDropout):
            plans[kind] = plan_dropout(modules, recipe, saved_rates)
        for name, mixin, _ in plans[kind].edits:
            if "forward" in vars(mixin) and "forward" in vars(modules[name]):
                raise ValueError(
                    f"The forward of {name or 'the model'!r} was replaced on the instance, and would bypass "
                    f"{kind.__name__}. Convert the model before the tool that did that."
                )
    return plans


def _install(model: nn.Module, plans: Plans) -> None:
    """Go from the model's plans to these. Those that are in both stay untouched."""
    if FME in plans and Route in plans:
        raise ValueError("FME and Route are alternatives, and a model takes one. To change over, call revert_model.")
    modules, before = dict(model.named_modules()), _current_plans(model)

    def absent_from(these: Plans, others: Plans) -> list[Plan]:
        return [plan for kind, plan in these.items() if others.get(kind) is not plan]

    for plan in absent_from(before, plans):
        if isinstance(plan.recipe, FRPC):
            undo_calibration(model)
        undo_edits(model, plan)
    if before:
        ungraft(model, Converted)
    for plan in absent_from(plans, before):
        for name, mixin, settings in plan.edits:
            graft(modules[name], mixin, settings)
    if plans:
        graft(model, Converted, {kind: plans[kind] for kind in KINDS if kind in plans})


def _check_fit(modules: Modules, plans: Plans, state_dict: Mapping[str, Any]) -> None:
    """Find what a strict load would refuse, while nothing has changed yet."""
    own = modules[""].state_dict()
    shapes = {key: getattr(value, "shape", None) for key, value in own.items() if not key.startswith(ROUTER_PREFIX)}
    recipe = plans[Route].recipe if Route in plans else None
    if isinstance(recipe, Route) and recipe.by == "router" and (router := router_tensors(state_dict)):
        load_router(modules[""], recipe, router)
        state_dict = {key: value for key, value in state_dict.items() if not key.startswith(ROUTER_PREFIX)}
    shapes.pop(RECORD_KEY, None)
    edits = plans[FRPC].edits if FRPC in plans else ()
    choices = {modules[name]: choice for name, mixin, choice in edits if mixin is PoolsFilters}
    for name, module in modules[""].named_modules(remove_duplicate=False):  # A shared layer has keys for each name.
        key = qualified(name, KINDS_KEY)
        if has_graft(module, PoolsFilters):
            del shapes[key]
        if module in choices:
            shapes[key] = (module.out_channels,)
            if key in state_dict:
                check_kinds(key, state_dict[key], module, choices[module])
    saved = {key: getattr(value, "shape", None) for key, value in state_dict.items() if key != RECORD_KEY}
    problems = {
        "Missing keys": [key for key in shapes if key not in saved and not key.endswith("num_batches_tracked")],
        "Unexpected keys": [key for key in saved if key not in shapes],
        "Keys of another shape": [key for key in saved if key in shapes and saved[key] != shapes[key]],
    }
    if found := [f"{problem}: {listing(keys)}." for problem, keys in problems.items() if keys]:
        raise RuntimeError(f"The checkpoint does not fit this {type(modules['']).__name__}. {' '.join(found)}")
