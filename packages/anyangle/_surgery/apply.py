"""The third step: graft the plans' edits onto the model. It cannot fail, since planning has checked everything."""

from torch import nn

from anyangle._grafts import graft, has_graft, ungraft
from anyangle._recipes import FRPC
from anyangle._route.holder import HoldsRouter
from anyangle._surgery.norms import undo_calibration
from anyangle._surgery.plan import Plans


def apply(model: nn.Module, before: Plans, after: Plans) -> None:
    """Go from some plans to others. Those with the very same edits in both stay untouched."""

    def absent_from(these: Plans, others: Plans) -> Plans:
        return {
            kind: plan for kind, plan in these.items() if kind not in others or others[kind].edits is not plan.edits
        }

    modules, gone, new = dict(model.named_modules()), absent_from(before, after), absent_from(after, before)
    old_edits, edits = ([edit for plan in plans.values() for edit in plan.edits] for plans in (gone, new))
    # A fitted router outlives a change of anything but its own settings.
    kept = [edit for edit in edits if edit.part is HoldsRouter and edit in old_edits]
    # An entry is replaced in one step, so that a call in another thread never finds the plain method.
    staying = {(modules[edit.name], edit.part) for edit in edits if isinstance(edit.part, str) or edit in kept}
    if FRPC in gone:
        undo_calibration(model)
    for part in {edit.part for edit in old_edits}:  # By part, not by name: the user may have moved layers since.
        for module in modules.values():
            if has_graft(module, part) and (module, part) not in staying:
                ungraft(module, part)
    for edit in edits:
        if edit not in kept:
            graft(modules[edit.name], edit.part, edit.settings)
