"""Finding each image's mask."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from anyangle.extend import Pair
from anyangle_cli._errors import CommandError
from anyangle_cli._folders import Folder, counted, scan
from anyangle_cli._images import SUFFIXES
from anyangle_cli._progress import mapped
from anyangle_cli._reading.coding import Census
from anyangle_cli._reading.masks import opened_mask
from anyangle_cli._reading.scenes import Stack, opened, split_slice

_MARK = re.compile(r"[-_. ]mask(?![a-z])|^mask[-_. ]")


@dataclass(frozen=True)
class Pairs:
    images: Folder
    masks: Path | None
    mask_of: Mapping[str, str]
    stack: Stack | None


def _key(file: str, is_mask: bool = False) -> tuple[str, str, int | None]:
    name, number = split_slice(file)
    path = PurePosixPath(unicodedata.normalize("NFC", name).casefold())
    stem = _MARK.sub("", path.stem) if is_mask else path.stem
    # Some tools add .png to the image's whole name.
    return str(path.parent), PurePosixPath(stem).stem if PurePosixPath(stem).suffix in SUFFIXES else stem, number


def pair_up(data: Path, masks: Path, stack: Stack | None) -> Pairs:
    """A mask has its image's relative path, but for the extension and any `_mask`. The folders may be one."""
    images, found = scan(data, stack), scan(masks, stack)
    files = found.files
    if data.samefile(masks):
        files = [file for file in files if _key(file) != _key(file, is_mask=True)]
    own = {masks.resolve() / file for file in files} if masks.resolve().is_relative_to(data.resolve()) else set()
    images = replace(images, files=[file for file in images.files if data.resolve() / file not in own])
    if not images.files:
        raise CommandError(f"{data} holds only masks.")
    by_key = defaultdict(list)
    for file in files:
        for key in {_key(file), _key(file, is_mask=True)}:
            by_key[key].append(file)
    mask_of, owners = {}, dict[str, str]()
    for file in images.files:
        if len(candidates := by_key[_key(file)]) > 1:
            raise CommandError(f"{data / file} has two masks in {masks}: {candidates[0]} and {candidates[1]}.")
        if candidates:
            mask_of[file] = candidates[0]
            if (owner := owners.setdefault(candidates[0], file)) != file:
                raise CommandError(f"{masks / candidates[0]} may be the mask of {owner} or of {file}. Rename one.")
    if missing := [file for file in images.files if file not in mask_of]:
        more = f", nor have {len(missing) - 1} more" if missing[1:] else ""
        raise CommandError(
            f"{data / missing[0]} has no mask in {masks}{more}. A mask has its image's name, with or without _mask."
        )
    spare = [file for file in files if file not in owners]
    notes = [counted("unpaired mask", spare, masks)] if spare else []
    return Pairs(replace(images, passed_over=[*images.passed_over, *notes]), masks, mask_of, stack)


def checked_pairs(pairs: Pairs, files: Sequence[str]) -> tuple[dict[str, Pair], Census]:
    """Each image's size, and what the masks hold. A mask of another size stops it."""

    def look(file: str) -> tuple[Pair, Census]:
        with opened(pairs.images.root, file, pairs.stack) as scene:
            if pairs.masks is None:
                return scene.size, Census()
            with opened_mask(pairs.masks, pairs.mask_of[file], pairs.stack, scene) as mask:
                if mask.size != scene.size:
                    sizes = ["×".join(map(str, size[::-1])) for size in (scene.size, mask.size)]
                    raise CommandError(f"{scene.path} is {sizes[0]}, and its mask {mask.path} is {sizes[1]}.")
                return scene.size, Census.of(mask)

    sizes, census = {}, Census()
    for file, (size, own) in zip(files, mapped(look, files, "checking masks"), strict=True):
        sizes[file] = size
        census.add(own)
    return sizes, census
