"""Short digests of a run's inputs, by which a checkpoint tells whether they have changed."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import nn

from anyangle_cli._examples import FileExamples
from anyangle_cli._progress import mapped
from anyangle_cli._reading.scenes import path_of, split_slice


def digest(values: Iterable[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(ascii(value).encode())
    return total.hexdigest()[:12]


def listing_digest(examples: FileExamples) -> str:
    """Changes if an image is added, removed, renamed or relabelled, or its file changes in size."""
    pairs = zip(examples.files, examples.labels or (), strict=True)
    return digest((file, label, path_of(examples.root, file).stat().st_size) for file, label in pairs)


def content_digest(root: Path, files: Sequence[str]) -> str:
    """Changes with any byte. Names and sizes can stay the same when two class folders swap, and dates when copied."""

    def of_file(file: str) -> bytes:
        with (root / file).open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()

    return digest(mapped(of_file, list(dict.fromkeys(split_slice(file)[0] for file in files)), "reading files"))


def weights_digest(network: nn.Module) -> str:
    state = network.state_dict().values()
    return digest(zlib.crc32(each.cpu().contiguous().flatten().view(torch.uint8).numpy().data) for each in state)
