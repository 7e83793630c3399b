"""Training in one process or many, with checkpoints that a killed run goes on from."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn

from anyangle import recorded_recipes
from anyangle.extend import logits_in, one_view, size_of, trains_in_any_layout
from anyangle_cli._errors import CommandError, explained, note
from anyangle_cli._progress import shown
from anyangle_cli._training.batches import Examples, HeldOutBatches, Share, TrainingBatches, loader, seed_from
from anyangle_cli._training.checkpoint import OtherRunError, load_checkpoint, save_checkpoint
from anyangle_cli._training.phases import Phases
from anyangle_cli._training.scores import evaluate, loss_of, means, totals_of
from anyangle_cli._training.settings import Precision, Settings

type Epoch = dict[str, Any]
"""Its number, its `train` and `validation` scores, and the time spent on training steps so far."""


def start_accelerator(precision: Precision) -> Accelerator:
    """Join the other processes, if `torchrun` or `accelerate launch` started any."""
    on_cpu = not torch.accelerator.is_available()
    if on_cpu and precision == "fp16":
        raise CommandError("fp16 needs a GPU. On a CPU, mixed precision is bf16.")
    return Accelerator(cpu=on_cpu, mixed_precision="no" if precision == "fp32" else precision)


@dataclass
class _Progress:
    step: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    totals: list[float] = field(default_factory=list)
    """Of the present epoch, up to the last checkpoint."""
    history: list[Epoch] = field(default_factory=list)


@dataclass
class Trainer:
    """Trains `model` in place. If `checkpoint` exists, it goes on from there, to the weights of an unbroken run."""

    accelerator: Accelerator
    model: nn.Module
    examples: Examples
    settings: Settings
    checkpoint: Path
    validation: HeldOutBatches | None = None
    identity: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else a checkpoint has to agree on."""
    workers: int = 0
    checkpoint_seconds: float = 60.0
    on_epoch: Callable[[list[Epoch]], None] = lambda history: None
    replace_other_run: bool = False
    """Whether to start anew, and not to stop, if the checkpoint is not this run's."""

    def __post_init__(self) -> None:
        accelerator, settings = self.accelerator, self.settings
        self.share = Share(accelerator.process_index, accelerator.num_processes)
        if (size := min(settings.batch_size, len(self.examples))) < 2 * self.share.processes:
            raise CommandError(f"A batch of {size} is too small: BatchNorm needs two images in each process.")
        self.batches = TrainingBatches(self.examples, settings, self.share)
        self.length = settings.epochs * self.batches.per_epoch
        self.layout = torch.channels_last if trains_in_any_layout(self.model) else torch.contiguous_format
        self.model.to(accelerator.device, memory_format=self.layout)  # type: ignore[call-overload]
        # A checkpoint may bring back the unfused form, which cannot take the scaler's arguments.
        fused: dict[str, Any] = {"fused": True} if settings.optimiser == "adamw" and not accelerator.scaler else {}
        optimiser = create_optimizer_v2(self.model, settings.optimiser, settings.lr, settings.weight_decay, **fused)
        warmup = int(settings.warmup * self.length)
        self.schedule = CosineLRScheduler(
            optimiser,
            self.length - warmup,
            settings.final_lr,
            warmup_t=warmup,
            warmup_lr_init=settings.lr / (warmup + 1),
            warmup_prefix=True,
            t_in_epochs=False,
        )
        self.parts: dict[str, Any] = {"model": self.model, "optimiser": optimiser}
        self.parts |= {"scaler": accelerator.scaler} if accelerator.scaler else {}
        self.run = {**self.identity, **asdict(settings), "processes": self.share.processes}
        self.progress = _Progress()
        self.phases = Phases()
        self._resume()
        self.totals = torch.zeros(1, device=accelerator.device)
        self.optimiser = accelerator.prepare_optimizer(optimiser)

    def _resume(self) -> None:
        tell = self.accelerator.on_main_process(note)
        try:
            state = load_checkpoint(self.checkpoint, self.run, recorded_recipes(self.model.state_dict()))
        except OtherRunError as error:
            if not self.replace_other_run:
                raise
            tell(f"Starting again, since {self.checkpoint} belongs to another run: {error.changes}.")
            return
        if state is None:
            return
        with explained(f"Cannot resume from {self.checkpoint}"):
            self.progress, self.phases = _Progress(**state["progress"]), Phases(**state.get("phases", {}))
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        if unknown := [key for key in self.run if key not in state["run"]]:
            tell(f"{self.checkpoint} does not record these, so they are taken as unchanged: {', '.join(unknown)}.")

    @property
    def steps(self) -> int:
        return self.phases.steps(self.length)

    def train(self) -> list[Epoch]:
        if not self.progress.step and self.settings.ensemble_share < 1:
            images = self.batches[0][0][:2].to(self.accelerator.device)
            self.phases = Phases.of(self.model, images, self.length, self.settings.ensemble_share)
        progress, remaining = self.progress, range(self.progress.step, self.steps)
        batches = loader(self.batches, remaining, self.workers)
        if self.accelerator.is_local_main_process:
            batches = shown(batches, "training", self.steps, progress.step)
        wrapped = self.accelerator.prepare_model(self.model).train()
        self._start_clocks()
        for images, labels in batches:
            with one_view(self.model) if self.phases.has_one_view(progress.step) else contextlib.nullcontext():
                self._step(wrapped, images, labels)
            ends_epoch = self.phases.place(progress.step) % self.batches.per_epoch == 0
            if ends_epoch or self._is_checkpoint_due():
                self._book()
                if ends_epoch:
                    self._end_epoch()
                    wrapped.train()
                self._save()
                if ends_epoch and self.accelerator.is_main_process:
                    self.on_epoch(progress.history)
                self._start_clocks()
        # Mixed precision leaves a `forward` on the instance, which would bypass any later conversion.
        vars(self.accelerator.unwrap_model(wrapped, keep_fp32_wrapper=False).eval()).pop("forward", None)
        return progress.history

    def _step(self, wrapped: nn.Module, images: Tensor, labels: Tensor) -> None:
        step, device = self.progress.step, self.accelerator.device
        seed_from("model", self.settings.seed, step, self.share.rank)
        self.schedule.step_update(self.phases.place(step))  # type: ignore[arg-type]
        logits = logits_in(wrapped(images.to(device, memory_format=self.layout)), size_of(images))
        labels = labels.to(device)
        self.optimiser.zero_grad()
        self.accelerator.backward(loss_of(logits, labels, self.settings.label_smoothing))
        self.optimiser.step()
        with torch.no_grad():
            self.totals = self.totals + totals_of(logits, labels)
        self.progress.step += 1

    def _start_clocks(self) -> None:
        self.started, self.cpu_started = time.monotonic(), time.process_time()

    def _is_checkpoint_due(self) -> bool:
        """By the first process's clock, since all have to agree."""
        is_due = time.monotonic() - self.started >= self.checkpoint_seconds
        if self.share.processes == 1:
            return is_due
        return bool(broadcast(torch.tensor(int(is_due), device=self.accelerator.device)))

    def _book(self) -> None:
        """Move the time and the totals since the last checkpoint into the progress."""
        progress, device = self.progress, self.accelerator.device
        progress.seconds += time.monotonic() - self.started
        progress.cpu_seconds += time.process_time() - self.cpu_started
        # Split dropout's branches are averaged as the values leave torch.
        new = self.accelerator.reduce(torch.tensor(self.totals.tolist(), device=device), "sum").tolist()
        progress.totals = [a + b for a, b in itertools.zip_longest(progress.totals, new, fillvalue=0.0)]
        self.totals = torch.zeros(1, device=device)
        if not math.isfinite(means(progress.totals)["loss"]):
            raise CommandError(f"The loss is no longer finite, by step {progress.step}. Try a lower --lr.")

    def _end_epoch(self) -> None:
        progress = self.progress
        epoch: Epoch = {"epoch": len(progress.history) + 1, "train": means(progress.totals)}
        if self.validation is not None:
            broadcast(list(self.model.buffers()))  # The first process's BatchNorm statistics are the ones saved.
            totals = evaluate(self.model, self.validation.read(self.workers, self.share))
            totals = totals.expand(len(progress.totals)).clone()  # A process may have had no batch.
            epoch["validation"] = means(self.accelerator.reduce(totals, "sum").tolist())
        progress.history.append(epoch | {"seconds": progress.seconds, "cpu_seconds": progress.cpu_seconds})
        progress.totals = _Progress().totals

    def _save(self) -> None:
        if self.accelerator.is_main_process:
            state = {name: part.state_dict() for name, part in self.parts.items()}
            state |= {"progress": asdict(self.progress), "phases": asdict(self.phases)}
            save_checkpoint(self.checkpoint, self.run, state)
