"""Time, peak memory and operation counts, on any device."""

import functools
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from anyangle._operations import count_operations
from benchmarks.timing import median_milliseconds

Work = Callable[[], object]


@dataclass(frozen=True)
class Bench:
    device: torch.device
    dtype: torch.dtype
    seconds: float

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def place(self, module: nn.Module) -> nn.Module:
        return module.to(self.device, self.dtype)

    def _finished(self, work: Work) -> None:
        work()
        torch.get_device_module(self.device).synchronize()

    def times(self, work: Mapping[str, Work], rounds: int | None = None) -> dict[str, float]:
        """Median milliseconds, over at least two rounds after a first. Quick work gets as many as fill the time."""
        finished = {name: functools.partial(self._finished, each) for name, each in work.items()}
        if rounds is None:
            start = time.perf_counter()
            for each in finished.values():
                each()
            rounds = max(2, round(self.seconds / (time.perf_counter() - start)))
        return median_milliseconds(finished, rounds, warm_up=rounds > 3)

    def peak_bytes(self, work: Work) -> int:
        """The most that `work` holds in tensors at once, beyond what was there before."""
        if self.device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats(self.device)
            before = torch.accelerator.memory_allocated(self.device)
            work()
            return torch.accelerator.max_memory_allocated(self.device) - before
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            work()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def operations(module: nn.Module, images: Tensor) -> int:
    """What the images add to a call. That leaves out transforming the weights, which inference does once."""
    return count_operations(module.eval(), torch.cat([images, images])) - count_operations(module, images)


def inference(model: Callable[[Tensor], object], images: Tensor) -> Work:
    if isinstance(model, nn.Module):
        model.eval()
    return functools.partial(torch.no_grad()(model.__call__), images)


def training_step(model: nn.Module, images: Tensor) -> Work:
    """Forward, backward and SGD with momentum. A rate of 0 does the same work, and keeps the weights finite."""
    optimiser = torch.optim.SGD(model.train().parameters(), lr=0, momentum=0.9)
    labels = torch.arange(len(images), device=images.device)

    def step() -> None:
        output = model(images)
        if isinstance(output, Tensor):
            loss = nn.functional.cross_entropy(output, labels)
        else:
            loss = sum(level.mean() for level in (output.values() if isinstance(output, dict) else output))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
