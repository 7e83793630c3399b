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
from anyangle_cli._convert import sampled
from anyangle_cli._errors import CommandError, explained, note, printable
from anyangle_cli._folders import scan
from anyangle_cli._labels import Labels
from anyangle_cli._models import check_runs, data_config, folder_of, open_model
from anyangle_cli._output import Output
from anyangle_cli._ownership import EXPORT

_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)
_CHECKED_IMAGES = 32
_TOLERANCE = 1e-3


def run_export(name: str, named: Path | None, data: Path | None, size: int | None, overwrite: bool) -> None:
    folder = folder_of(name)
    out = named or (folder / EXPORT if folder else Path(f"{name.rpartition('/')[2]}.onnx"))
    if out.suffix.lower() != ".onnx":
        raise CommandError(f"--out must be a .onnx file, not {out}.")
    output = Output.of_export(out, overwrite, is_named=named is not None)
    output.check()
    model = open_model(name, size)
    check_runs(model, name)
    config = data_config(model)
    if data is None:
        generator = torch.Generator().manual_seed(0)
        batches = [torch.randn(count, *config["input_size"], generator=generator) for count in _CHECKED_BATCHES]
    else:
        photos = scan(data)
        note(*photos.passed_over)
        images = torch.cat([batch for batch, _ in sampled(model, photos, _CHECKED_IMAGES).read()])
        batches = [batch for batch in (images[:1], images[1:]) if len(batch)]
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
        difference = _largest_difference(model, staging / out.name, batches)
    shape = ", ".join(map(str, config["input_size"]))
    typer.echo(f"Saved {printable(out)}: images (batch, {shape}) to logits (batch, {labels.count}).")
    sizes = " and ".join(str(len(batch)) for batch in batches)
    typer.echo(f"onnxruntime's logits are within {difference:.1e} of PyTorch's, at batch sizes {sizes}.")
    if data is None and any(isinstance(recipe, Route) for recipe in recorded_recipes(model.state_dict())):
        typer.echo("That was on noise, which is routed differently from real images. Pass --data to check those.")


@torch.no_grad()
def _largest_difference(model: nn.Module, file: Path, batches: list[torch.Tensor]) -> float:
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    differences = []
    for images in batches:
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
