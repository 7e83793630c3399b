"""The state of an unfinished run, as tensors and plain data."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from anyangle_cli._errors import CommandError
from anyangle_cli._files import replacing


def save_checkpoint(path: Path, run: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({"run": dict(run), **state}, file)


def load_checkpoint(path: Path, run: Mapping[str, Any]) -> dict[str, Any] | None:
    """The saved state, if there is one. It must belong to the run that `run` describes."""
    if not path.exists():
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        saved = dict(state["run"])
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, TypeError, ValueError) as error:
        raise CommandError(f"{path} is damaged, or is no checkpoint. Delete it to start again.") from error
    if changed := [f"{key} was {saved.get(key)}, not {value}" for key, value in run.items() if saved.get(key) != value]:
        raise CommandError(
            f"{path} belongs to another run: {'; '.join(changed)}. Repeat that command to resume, choose another "
            "--out, or pass --overwrite."
        )
    return state
