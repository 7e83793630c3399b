"""A warm-up that follows the run's length, and an optimiser that resumes."""

import math
from typing import Any

from torch import nn
from torch.optim import Optimizer

FOLLOWS_THE_RUN = -1
"""As `SOLVER.WARMUP_ITERS`. It tells a value that nobody set from one that was set to Detectron2's default."""
LONGEST_WARMUP = 1000


def warmup_steps(max_iter: int) -> int:
    return min(LONGEST_WARMUP, math.ceil(max_iter / 10))


def warmup_length(max_iter: int) -> float:
    """The default warm-up as a share of the run, for a LazyConfig: a tenth, and at most 1,000 steps."""
    return warmup_steps(max_iter) / max_iter


def make_resumable(optimizer: Optimizer, model: nn.Module) -> None:
    """On loading, let each parameter get its own saved state, while rates and decays stay those of the config."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["param_names"] = [names.get(parameter, "") for parameter in group["params"]]
        group.setdefault("initial_lr", group["lr"])  # A schedule that starts past step 0 asks for it.
    optimizer.register_load_state_dict_pre_hook(_state_by_name)


def _state_by_name(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    groups = optimizer.state_dict()["param_groups"]
    own_names, saved_names = _names(groups), _names(saved["param_groups"])
    if not all((*own_names, *saved_names)):  # Only their order tells these apart, and torch checks their counts.
        return saved
    states = {saved_names[index]: state for index, state in saved["state"].items()}
    state = {index: states[name] for index, name in enumerate(own_names) if name in states}
    return {"state": state, "param_groups": groups}


def _names(groups: list[dict[str, Any]]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", [""] * len(group["params"]))]
