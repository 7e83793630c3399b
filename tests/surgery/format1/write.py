"""Write the format-1 checkpoints. Run it with anyangle 0.1.0, from `tests`: `python -m surgery.format1.write`.

Each file holds the state dict under `state.`, an `input`, and what that release gave for it under `output.`.
"""

import json

import torch
from safetensors.torch import save_file

from anyangle import calibrate, convert_model
from surgery.format1.hosts import FIXTURES, path_of
from zoo.case import as_if_trained, pictures
from zoo.nests import tensors


@torch.no_grad()
def contents(fixture):
    torch.manual_seed(0)
    model = convert_model(as_if_trained(fixture.host()), *fixture.recipes)
    if fixture.is_calibrated:
        calibrate(model, pictures(48, (32, 32)).split(16))
    state = model.state_dict()
    if json.loads(bytes(state["anyangle_record"].tolist()))["format"] != 1:
        raise SystemExit("This release does not write format 1. Install anyangle 0.1.0.")

    # One is upside down, so that a route has to pick another view than the first. Halves keep the files small.
    images = pictures(2, fixture.size).half()
    images[1] = images[1].rot90(2, (1, 2))
    outputs = tensors(model(images.float()))
    return (
        {f"state.{key}": value for key, value in state.items()}
        | {"input": images}
        | {f"output.{name}": value for name, value in outputs.items()}
    )


if __name__ == "__main__":
    for name, fixture in FIXTURES.items():
        save_file({key: value.contiguous() for key, value in contents(fixture).items()}, path_of(name))
