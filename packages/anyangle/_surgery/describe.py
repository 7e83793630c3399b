"""A table of what was converted, and a verdict from a run."""

from collections import defaultdict
from typing import Any

from torch import nn

from anyangle._detect.running import RunsViews
from anyangle._grafts import has_graft
from anyangle._route.holder import HoldsRouter, summarise_router
from anyangle._surgery.confirm import examine, form_for
from anyangle._surgery.converted import Converted, converted_within
from anyangle._surgery.cover import Cover
from anyangle._surgery.plan import views_plan
from anyangle._surgery.resolve import is_known
from anyangle._trials.twin import Unrunnable
from anyangle._views.sets import exact_turn, parse_views

_NO_PROMISE = "Not invariant: no turn or mirror of the image gives this same set of views."


def describe(model: nn.Module, example: Any = None) -> str:
    """A table of the model's recipes and layers, how its outputs are read, and whether it is invariant.

    The verdict comes from a run on a copy of the model as it is now, unless an adapter knows the model.

    Args:
        example: As for `convert_model`.
    """
    sections = []
    for name, converted in converted_within(model).items():
        rows = [("recipe", "where", "what")]
        for plan in converted._anyangle_plans.values():
            rows += [(type(plan.recipe).__name__, where or "model", what) for where, what in plan.rows]
        if isinstance(converted, HoldsRouter):
            rows.append(("Route", "router", summarise_router(converted)))
        widths = [max(len(row[column]) for row in rows) for column in range(2)]
        title = f"{type(converted).__name__} at {name!r}" if name else type(converted).__name__
        table = [f"  {recipe:<{widths[0]}}  {where:<{widths[1]}}  {what}" for recipe, where, what in rows]
        sections.append("\n".join([title, *table, *_findings(converted, example)]))
    sections += [_wrapper(name, module) for name, module in model.named_modules() if isinstance(module, RunsViews)]
    return "\n\n".join(sections) or f"{type(model).__name__}: not converted."


def _wrapper(name: str, model: RunsViews) -> str:
    settings = model._anyangle_wrapper
    count = f"{len(parse_views(settings.views))} views ({settings.views})"
    lines = [
        f"{type(model).__name__} at {name!r}" if name else type(model).__name__,
        f"  wrapper  {f'the best of {count} by {settings.by}' if settings.by else count}, "
        f"objects merged by {settings.reduce} above IoU {settings.iou_threshold}",
    ]
    lines += [f"  router   {summarise_router(model)}"] if isinstance(model, HoldsRouter) else []
    if "forward" in vars(model) and getattr(model.forward, "__wrapped__", None) is None:
        return "\n".join([*lines, "Not invariant: its forward was replaced on the instance."])
    promise = _promise(settings.views)
    return "\n".join([*lines, f"Its objects turn with the image: {promise}." if promise else _NO_PROMISE])


def _findings(model: Converted, example: Any) -> list[str]:
    plan: Any = views_plan(model._anyangle_plans)
    if plan is None:
        return ["Not invariant: these recipes pay only through training."]
    recipe, cover, flaw = plan.recipe, plan.cover, None
    if (promise := _promise(str(recipe.views), cover)) is None:
        return [_NO_PROMISE]
    modules = dict(model.named_modules())
    for name, part, _ in plan.edits:
        if name not in modules or not has_graft(modules[name], part):
            return [f"Not invariant: {name!r} held the ensemble, and has been replaced. Convert the model again."]
    if example is not None or not is_known(modules, recipe, cover):
        form = plan.form if plan.form and example is None else form_for(model, recipe, example)
        try:
            if form is None:
                raise Unrunnable("no input can be made up")
            cover, flaw = examine(model, recipe, cover, form)
        except (TypeError, ValueError) as error:
            if isinstance(error, Unrunnable) and example is None:
                return ["So far unconfirmed: no input can be made up. Call the model once, or pass an example."]
            flaw = str(error).partition(". ")[0].removesuffix(".")
    lines = [f"It covers the whole model. {cover.reason}"] if cover.reason else []
    lines += [f"Outputs: {_outputs(cover)}."] if cover.layouts.get("forward") else []
    lines += [] if flaw else [f"Covers: {_methods(plan)}."]
    return [*lines, f"Not invariant: {flaw[0].lower()}{flaw[1:]}." if flaw else f"Invariant: {promise}."]


def _promise(name: str, cover: Cover | None = None) -> str | None:
    views = parse_views(name)
    turns = {1: "quarter turns", 2: "half turns", 4: ""}[exact_turn(views)]
    mirrors = "mirrors" if any(view.mirror for view in views) else ""
    stride = cover and cover.lattice and f"stride·k + {cover.lattice.remainder}".removesuffix(" + 0")
    sizes = f" at sizes {stride or 'stride·k + 1'}" if cover and cover.align == "host" else ""
    return (
        f"exact under {' and '.join(filter(None, (turns, mirrors)))}{sizes}, in eval mode" if turns or mirrors else None
    )


def _outputs(cover: Cover) -> str:
    keys: dict[str, list[str]] = defaultdict(list)
    for key, text in cover.layouts["forward"].items():
        keys[" or ".join(f"'{each}'" for each in text.split("|"))] += [key] * (key not in ("", "*"))
    text = "; ".join(f"{', '.join(names)} as {text}" if names else text for text, names in keys.items())
    return f"{text}, by their number of axes" if " or " in text else text


def _methods(plan: Any) -> str:
    on = plan.cover.place.on
    methods = dict.fromkeys(["forward", *(part for name, part, _ in plan.edits if not name and isinstance(part, str))])
    return ", ".join(methods) + (f", and any method that calls {on!r}" if on else "")
