"""A table of what was converted."""

from torch import nn

from anyangle._surgery.converted import converted_within
from anyangle._surgery.router_holder import HoldsRouter, summarise_router


def describe(model: nn.Module) -> str:
    """A table of the model's recipes and layers, and which kind of robustness they give."""
    sections = []
    for name, converted in converted_within(model).items():
        plans = converted._anyangle_plans.values()
        rows = [("recipe", "where", "what")]
        rows += [(type(plan.recipe).__name__, where or "model", what) for plan in plans for where, what in plan.rows]
        if isinstance(converted, HoldsRouter):
            rows.append(("Route", "router", summarise_router(converted)))
        widths = [max(len(row[column]) for row in rows) for column in range(2)]
        promise = next((plan.promise for plan in plans if plan.promise), None)
        verdict = f"Invariant: {promise}." if promise else "Not invariant: these recipes pay only through training."
        title = f"{type(converted).__name__} at {name!r}" if name else type(converted).__name__
        table = [f"  {recipe:<{widths[0]}}  {where:<{widths[1]}}  {what}" for recipe, where, what in rows]
        sections.append("\n".join([title, *table, verdict]))
    return "\n\n".join(sections) or f"{type(model).__name__}: not converted."
