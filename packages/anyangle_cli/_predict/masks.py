"""A mask for each image. A scene streams through in tiles, so its size costs no memory."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anyangle.extend import Tiles, blended_blocks, exact_frames
from anyangle_cli._crops import tile_for
from anyangle_cli._errors import CommandError
from anyangle_cli._predict.base import Predictor, running
from anyangle_cli._predict.names import SUFFIXES, UNCERTAINTY, output_stems
from anyangle_cli._predict.results import Entry
from anyangle_cli._predict.views import logits_and_disagreement
from anyangle_cli._predict.writers import MaskStyle, class_colours, suffix_for, writing
from anyangle_cli._progress import counting
from anyangle_cli._reading.bands import Scaled, normalised
from anyangle_cli._reading.coding import Coding
from anyangle_cli._reading.masks import opened_mask
from anyangle_cli._reading.scenes import opened, windows

_FLOAT = np.dtype(np.float32)


class MaskPredictor(Predictor):
    @functools.cached_property
    def stems(self) -> dict[str, str]:
        return output_stems(self.folder.files)

    @functools.cached_property
    def style(self) -> MaskStyle:
        return MaskStyle.of(self.model.coding or Coding.of_indices(self.model.classes))

    def names(self) -> Iterable[str]:
        kinds = ("", UNCERTAINTY) if self.has_uncertainty else ("",)
        for file, stem in self.stems.items():
            # Which of the two it gets shows only in the file itself.
            if any(os.path.lexists(self.results.folder / (stem + kind + each)) for kind in kinds for each in SUFFIXES):
                with contextlib.suppress(CommandError), opened(self.folder.root, file, self.bands.stack) as scene:
                    yield from (stem + kind + suffix_for(scene, self.style.values.dtype) for kind in kinds)

    def answer(self, file: str) -> Entry:
        model, style = self.model, self.style
        with contextlib.ExitStack() as files:
            scene = files.enter_context(opened(self.folder.root, file, self.bands.stack))
            scaled, suffix = Scaled(scene, self.bands, model.channels), suffix_for(scene, style.values.dtype)
            names = [self.stems[file] + kind + suffix for kind in ("", UNCERTAINTY)[: 1 + self.has_uncertainty]]
            paths = [self.results.staging / name for name in names]
            write_mask = files.enter_context(
                writing(paths[0], scene, style.values.dtype, style.values[-1], style.palette)
            )
            write_doubt = files.enter_context(writing(paths[1], scene, _FLOAT, math.nan)) if paths[1:] else None
            bar = files.enter_context(counting(file, math.prod(scene.size), "px"))

            def read(rows: slice, columns: slice) -> Tensor:
                """A last channel marks nodata."""
                values = scaled(rows, columns)
                return torch.cat([normalised(values, model.config), values.isnan().all(0, keepdim=True)])[None]

            tiles = Tiles(self.tile or tile_for(model, max(scene.size)))
            for rows, columns, maps in blended_blocks(self._maps, read, scene.size, tiles, exact_frames(model.network)):
                is_void, (best, classes) = maps["void"][0, 0] > 0.5, maps["logits"][0].max(0)
                if best.isnan().any():
                    raise CommandError(f"{model.name} gives NaN for {scene.path}.")
                write_mask(rows, columns, style.values[classes.cpu().masked_fill(is_void, -1).numpy()])
                if write_doubt:
                    write_doubt(rows, columns, maps["doubt"][0, 0].cpu().masked_fill(is_void, math.nan).numpy())
                bar.update(is_void.numel())
        return {"outputs": names}

    def _maps(self, tiles: Tensor) -> dict[str, Tensor]:
        images, void = tiles[:, :-1], tiles[:, -1:]
        if void.all():  # Nothing of it is kept.
            blank = images.new_zeros(1, 1, *images.shape[2:], device=self.place.device)
            return {
                "void": void,
                "logits": blank.expand(-1, self.model.classes, -1, -1),
                **({"doubt": blank} if self.has_uncertainty else {}),
            }
        with running(self.model, " Try another --tile."), self.place.inference():
            images = images.to(self.place.device).contiguous(memory_format=self.place.layout_for(self.model.network))
            if not self.has_uncertainty:
                return {"void": void, "logits": self.model.logits(images).float()}
            logits, doubt = logits_and_disagreement(self.model, images)
            return {"void": void, "logits": logits, "doubt": doubt[:, None]}

    def preview(self, entry: Entry) -> tuple[Image.Image, str]:
        picture, path = super().preview(entry)[0], self.results.path_of(entry["outputs"][0])
        small = np.empty((picture.height, picture.width), np.int64)
        with opened_mask(path.parent, path.name) as mask:
            down, across = (
                (np.arange(few) * 2 + 1) * many // (2 * few) for few, many in zip(small.shape, mask.size, strict=True)
            )
            for rows, columns in windows(mask.size):
                tall, wide = (
                    (down >= rows.start) & (down < rows.stop),
                    (across >= columns.start) & (across < columns.stop),
                )
                small[np.ix_(tall, wide)] = mask.read(rows, columns)[
                    np.ix_(down[tall] - rows.start, across[wide] - columns.start)
                ]
        pixels = np.array(picture.convert("RGB"))
        for value, colour in zip(self.style.values[1:-1], class_colours(self.model.classes)[1:], strict=True):
            pixels[small == value] = pixels[small == value] // 2 + colour // 2
        return Image.fromarray(pixels), ""
