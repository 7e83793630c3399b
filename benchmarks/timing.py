"""Timing several things side by side."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_milliseconds(
    work: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, float]:
    """Take turns, so that a change in the machine's speed hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + warm_up):
        for name, run in work.items():
            start = time.perf_counter()
            run()
            samples[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(times[warm_up:]) for name, times in samples.items()}
