"""The steps that experiments are made of. Each keeps its result on disk, and is passed over once that is there."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from accelerate import Accelerator
from torch import nn

import networks  # noqa: F401
from anyangle import audit
from anyangle_cli._errors import CommandError
from anyangle_cli._files import write_json
from anyangle_cli._training.batches import Examples, HeldOutBatches, seed_from
from anyangle_cli._training.loop import Trainer
from anyangle_cli._training.scores import evaluate, means
from anyangle_cli._training.settings import Settings, Transform

TEST_BATCH = 100


@dataclass(frozen=True)
class Steps:
    out: Path
    accelerator: Accelerator
    workers: int = 0

    def train(
        self,
        name: str,
        model: nn.Module,
        examples: Examples,
        settings: Mapping[str, Any],
        validation: HeldOutBatches | None = None,
    ) -> nn.Module:
        """A finished run's checkpoint stays, so a second call only loads its weights."""
        checkpoint = self.out / "checkpoints" / f"{name}.pt"
        trainer = Trainer(self.accelerator, model, examples, Settings(**settings), checkpoint, validation)
        trainer.workers = self.workers
        trainer.on_epoch = lambda history: print(name, history[-1], flush=True)
        self._write(f"{name}.history", trainer.train())
        self.accelerator.free_memory()
        return model

    def keep(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if (path := self.out / f"{name}.json").exists():
            return json.loads(path.read_text(encoding="utf-8"))
        start = time.process_time()
        with self.accelerator.autocast():
            result = measure() | {"cpu_seconds": time.process_time() - start}
        self._write(name, result)
        return result

    def test(self, name: str, model: nn.Module, examples: Examples, transform: Transform = "none") -> float:
        batches = HeldOutBatches(examples, TEST_BATCH, transform).read(self.workers)
        top1 = self.keep(name, lambda: means(evaluate(model.to(self.accelerator.device), batches).tolist()))["top1"]
        print(f"{name}: {top1:.2%}", flush=True)
        return top1

    def audit(self, name: str, model: nn.Module, examples: Examples) -> None:
        self.keep(name, lambda: audit(model, HeldOutBatches(examples, TEST_BATCH).read(self.workers)).to_dict())

    def hold_to(self, protocol: Mapping[str, Any]) -> None:
        """Refuse to mix the results of two protocols in one folder."""
        if self.keep("protocol", lambda: {"protocol": protocol})["protocol"] != protocol:
            raise CommandError(f"{self.out} holds the results of another protocol. Choose another --out.")

    def _write(self, name: str, data: Any) -> None:
        if self.accelerator.is_main_process:
            write_json(self.out / f"{name}.json", data)


def build(network: Mapping[str, Any], classes: int, seed: int, **options: Any) -> nn.Module:
    """`network` holds the arguments of `timm.create_model`."""
    seed_from("weights", seed)
    return timm.create_model(**network, **options, num_classes=classes).to(memory_format=torch.channels_last)
