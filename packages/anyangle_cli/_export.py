"""`anyangle export`: ONNX with a dynamic batch, checked against onnxruntime."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import torch
import typer
from torch import nn

from anyangle import Route, recorded_recipes
from anyangle_cli._errors import CommandError, explained, printable
from anyangle_cli._labels import Labels
from anyangle_cli._models import check_runs, data_config, folder_of, open_model
from anyangle_cli._output import Output
from anyangle_cli._ownership import EXPORT

_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)
_TOLERANCE = 1e-3


def run_export(name: str, named: Path | None, size: int | None, overwrite: bool) -> None:
    folder = folder_of(name)
    out = named or (folder / EXPORT if folder else Path(f"{name.rpartition('/')[2]}.onnx"))
    if out.suffix.lower() != ".onnx":
        raise CommandError(f"--out must be a .onnx file, not {out}.")
    output = Output.of_export(out, overwrite, is_named=named is not None)
    output.check()
    model = open_model(name, size)
    if any(isinstance(recipe, Route) for recipe in recorded_recipes(model.state_dict())):
        raise CommandError(f"{name} is routed: which views it runs depends on the image. Export a model with FME.")
    check_runs(model, name)
    config = data_config(model)
    with explained(f"Cannot export {name}"), _quiet():
        program = torch.onnx.export(
            model,
            (torch.zeros(_TRACED_BATCH, *config["input_size"]),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    labels = Labels.of(model)
    names = [labels.names.get(index) for index in range(labels.count)]
    program.model.metadata_props.update(preprocessing=json.dumps(config), label_names=json.dumps(names))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    with output.saving() as staging, explained(f"The ONNX form of {name} failed, and was not saved"):
        (staging / out.name).write_bytes(program.model_proto.SerializeToString())
        difference = _largest_difference(model, staging / out.name, config["input_size"])
    shape = ", ".join(map(str, config["input_size"]))
    typer.echo(f"Saved {printable(out)}: images (batch, {shape}) to logits (batch, {labels.count}).")
    batches = " and ".join(map(str, _CHECKED_BATCHES))
    typer.echo(f"onnxruntime's logits are within {difference:.1e} of PyTorch's, at batch sizes {batches}.")


@torch.no_grad()
def _largest_difference(model: nn.Module, file: Path, shape: tuple[int, ...]) -> float:
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    generator, differences = torch.Generator().manual_seed(0), []
    for count in _CHECKED_BATCHES:
        images = torch.randn(count, *shape, generator=generator)
        got, expected = torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), model(images)
        torch.testing.assert_close(got, expected, rtol=0, atol=_TOLERANCE * expected.abs().max().item())
        differences.append((got - expected).abs().max().item())
    return max(differences)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals through every channel."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
