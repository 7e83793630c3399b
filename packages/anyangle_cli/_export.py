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
from anyangle.extend import logits_in, size_of
from anyangle_cli._errors import CommandError, explained, note, printable
from anyangle_cli._folders import scan
from anyangle_cli._models import check_runs, folder_of, open_model
from anyangle_cli._models.base import Request
from anyangle_cli._output import Output
from anyangle_cli._ownership import EXPORT
from anyangle_cli._recipes import sampled

_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)
_CHECKED_IMAGES = 32
_TOLERANCE = 1e-3


class _Logits(nn.Module):
    """One tensor, whatever nest its host returns."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return logits_in(self.network(images), size_of(images))


def run_export(name: str, named: Path | None, request: Request, data: Path | None, overwrite: bool) -> None:
    folder = folder_of(name)
    out = named or (folder / EXPORT if folder else Path(f"{name.rpartition('/')[2].rpartition(':')[2]}.onnx"))
    if out.suffix.lower() != ".onnx":
        raise CommandError(f"--out must be a .onnx file, not {out}.")
    output = Output.of_export(out, overwrite, is_named=named is not None)
    output.check()
    model = open_model(name, request)
    if model.task == "objects":
        raise CommandError(f"{name} is a detector, and export takes models that give classes or masks.")
    check_runs(model)
    config, bands, network = model.config, model.bands.overridden(request.bands), _Logits(model.network).eval()
    if data is None:
        generator = torch.Generator().manual_seed(0)
        batches = [torch.randn(count, *config["input_size"], generator=generator) for count in _CHECKED_BATCHES]
    else:
        photos = scan(data, bands.stack)
        note(*photos.passed_over)
        images = torch.cat(list(sampled(model, photos, bands, _CHECKED_IMAGES if model.task == "classes" else 4)))
        batches = [batch for batch in (images[:1], images[1:]) if len(batch)]
    with explained(f"Cannot export {name}"), _quiet():
        program = torch.onnx.export(
            network,
            (torch.zeros(_TRACED_BATCH, *config["input_size"]),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    notes = {"preprocessing": config, "label_names": model.labels.listed(), "bands": bands.to_dict()}
    notes |= {"masks": model.coding.to_dict()} if model.coding else {}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in notes.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    with output.saving() as staging, explained(f"The ONNX form of {name} failed, and was not saved"):
        (staging / out.name).write_bytes(program.model_proto.SerializeToString())
        difference = _largest_difference(network, staging / out.name, batches)
    shape = ", ".join(map(str, config["input_size"]))
    logits = ", ".join(map(str, [model.classes, *(config["input_size"][1:] if model.task == "masks" else ())]))
    typer.echo(f"Saved {printable(out)}: images (batch, {shape}) to logits (batch, {logits}).")
    sizes = " and ".join(str(len(batch)) for batch in batches)
    typer.echo(f"onnxruntime's logits are within {difference:.1e} of PyTorch's, at batch sizes {sizes}.")
    if data is None and any(isinstance(recipe, Route) for recipe in recorded_recipes(model.network.state_dict())):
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
