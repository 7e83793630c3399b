"""Where a model runs: the device, the precision, and the other processes of a launcher."""

import contextlib
import datetime
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from anyangle.extend import takes_any_layout
from anyangle_cli._errors import CommandError, explained, note
from anyangle_cli._training.batches import Share
from anyangle_cli._training.settings import Precision

_LONGEST_WAIT = datetime.timedelta(days=7)
"""One process may get a scene that takes far longer than all other files."""


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@dataclass(frozen=True)
class Place:
    device: torch.device
    precision: Precision
    share: Share

    @property
    def is_main(self) -> bool:
        return self.share.rank == 0

    def tell(self, *lines: object) -> None:
        if self.is_main:
            note(*lines)

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def layout_for(network: nn.Module) -> torch.memory_format:
        return torch.channels_last if takes_any_layout(network) else torch.contiguous_format

    def put(self, network: nn.Module) -> None:
        network.to(self.device, memory_format=self.layout_for(network))  # type: ignore[call-overload]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32"):
            yield

    def gathered[Value](self, value: Value) -> list[Value]:
        """Every process's value. It waits for them all."""
        if self.share.processes == 1:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """For a download, or a look at the output that may tidy it."""
        if not self.is_main:
            self.gathered(None)
        yield
        if self.is_main:
            self.gathered(None)


@contextlib.contextmanager
def placed(name: str | None, precision: Precision) -> Iterator[Place]:
    """Join the other processes, if `torchrun` or `accelerate launch` started any. Each takes its own accelerator."""
    with explained(f"Cannot use --device {name}"):
        device = default_device() if name is None else torch.device(name)
        if device.type not in ("cpu", default_device().type):
            raise ValueError(f"torch finds only {' and '.join(sorted({'cpu', default_device().type}))} here.")
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
        torch.empty(0, device=device)
    if device.type == "cpu" and precision == "fp16":
        raise CommandError("fp16 needs a GPU. On a CPU, mixed precision is bf16.")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Place(device, precision, Share())
        return
    from accelerate import PartialState

    state: Any = PartialState(cpu=True, timeout=_LONGEST_WAIT)  # They exchange only small results.
    yield Place(device, precision, Share(state.process_index, state.num_processes))
    state.wait_for_everyone()
    state.destroy_process_group()
