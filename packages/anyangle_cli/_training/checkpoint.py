"""The state of an unfinished run, as tensors and plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from anyangle import Recipe, recorded_recipes
from anyangle.extend import differences
from anyangle_cli._errors import CommandError, explained
from anyangle_cli._files import replacing


class OtherRunError(CommandError):
    """The checkpoint is sound, and was written with other settings or images."""

    def __init__(self, path: Path, changes: str) -> None:
        super().__init__(
            f"{path} belongs to another run: {changes}. Repeat that command to resume, choose another --out, or "
            "pass --overwrite."
        )
        self.changes = changes


def save_checkpoint(path: Path, run: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file, explained(f"Cannot write {path}"):
        torch.save({"run": dict(run), **state}, file)


def load_checkpoint(path: Path, run: Mapping[str, Any], recipes: Sequence[Recipe]) -> dict[str, Any] | None:
    """The saved state, if there is one. Whatever it recorded of its run must agree with `run`."""
    if not path.exists():
        return None
    with explained(f"Cannot read the checkpoint {path}"):
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        saved = dict(state["run"])
        if not differences(recorded_recipes(state["model"]), recipes):  # Their text also shows what was left open.
            saved.pop("recipes", None)
    if changed := [f"{key} was {was}, not {run.get(key)}" for key, was in saved.items() if run.get(key) != was]:
        raise OtherRunError(path, "; ".join(changed))
    return state
