"""`tiled`, for images that are in memory."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._checks import check_images
from anyangle._detect.running import RunsViews, is_detector, objects_in
from anyangle._engine.run import PLAIN_VALUES, opaque_output, output_name
from anyangle._hosts import takes_any_layout
from anyangle._surgery.calibrate import in_eval_mode
from anyangle._surgery.outputs import engine_of, exact_frames
from anyangle._tensors import in_fast_layout
from anyangle._tiling.grid import Tiles
from anyangle._tiling.maps import Maps, blended_blocks
from anyangle._tiling.objects import scene_objects
from anyangle._values.layouts import Layout, look_up, with_last_axes_turning
from anyangle._values.nests import leaves, replaced
from anyangle._views.grids import size_of
from anyangle._views.warp import resized


@torch.no_grad()
def tiled(model: Callable[..., Any], images: Tensor, size: int = 512, overlap: float = 0.25) -> Any:
    """Run a model on images of any size, a tile at a time, in eval mode.

    The tiles lie symmetrically about the image's centre, so the result of a converted or wrapped model turns exactly
    with the image.

    Args:
        model: One that gives maps, or a detector. Give a function that detects to `wrap_detector` first.
        images: Preprocessed, as (batch, channels, height, width). Each tile moves to the model's device.
        size: A tile's side. For maps, a shorter image is mirrored to fill it.
        overlap: The least part of a tile that its neighbour covers too.

    Returns:
        The model's own nest of maps, blended, at the images' size and on their device. Or for a detector, a dict for
        each image, of `boxes`, `scores` and `labels`, and any `keypoints`. Each of any `masks` covers only the pixels
        of its row in `mask_boxes`.

    >>> tiled(nn.Conv2d(3, 2, 3, padding=1), torch.rand(1, 3, 70, 101), size=32).shape
    torch.Size([1, 2, 70, 101])
    """
    check_images(images)
    if not images.numel():
        raise ValueError(f"tiled got no pixels: the images have shape {tuple(images.shape)}.")
    tiles, frames = Tiles(size, overlap), exact_frames(model)
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    device = next(iter(weights), images).device

    def reader(batch: Tensor) -> Callable[[slice, slice], Tensor]:
        return lambda rows, columns: batch[..., rows, columns].to(device)

    with in_eval_mode(model) if isinstance(model, nn.Module) else contextlib.nullcontext():
        if isinstance(model, nn.Module) and is_detector(model):
            flip = model._anyangle_wrapper.keypoint_flip if isinstance(model, RunsViews) else None
            return [
                scene_objects(
                    lambda tile: objects_in(model, tile), reader(image), size_of(image), tiles, frames, flip
                ).to_dict()
                for image in images.split(1)
            ]
        network, whole = _GivesMaps(model), dict[str, Tensor]()
        for block in blended_blocks(network, reader(images), size_of(images), tiles, frames):
            for key, maps in block.maps.items():
                if key not in whole:
                    whole[key] = images.new_empty((*maps.shape[:2], *size_of(images)), dtype=maps.dtype)
                whole[key][..., block.rows, block.columns] = maps
        return network.rebuilt(whole)


class _GivesMaps:
    """The model's outputs as planes at the tile's size."""

    nest: Any

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model, self.layouts = model, dict[str, Layout]()
        self.is_free = isinstance(model, nn.Module) and takes_any_layout(model)

    def __call__(self, tiles: Tensor) -> Maps:
        self.nest = self.model(in_fast_layout(tiles, self.is_free))
        outputs = {key: each for key, each in leaves(self.nest).items() if not isinstance(each, PLAIN_VALUES)}
        self.layouts = self.layouts or {key: self._layout(key, each, len(tiles)) for key, each in outputs.items()}
        planes = {key: layout.to_planes(outputs[key]) for key, layout in self.layouts.items()}
        side = size_of(tiles)
        return {key: each if size_of(each) == side else resized(each, side) for key, each in planes.items()}

    def _layout(self, key: str, output: object, count: int) -> Layout:
        if not isinstance(output, Tensor):
            raise TypeError(opaque_output(key, output))
        layout = None
        if isinstance(self.model, nn.Module):
            engine = engine_of(self.model)
            layout = look_up(engine.stated_for(self.nest), key, output.ndim) or look_up(engine.found, key, output.ndim)
        if layout is None and output.ndim >= 3:
            layout = with_last_axes_turning(output.ndim)
        is_map = layout is not None and layout.is_map and len(output) == count
        if layout is None or not is_map or len({*size_of(layout.to_planes(output))}) > 1:
            raise ValueError(
                f"{output_name(key)} has shape {tuple(output.shape)}, and is no map of a square tile. tiled blends "
                "maps, and joins the objects of a detector. Give it a function that returns only the maps."
            )
        if not output.is_floating_point():
            raise ValueError(f"{output_name(key)} is {output.dtype}, which cannot be blended. Return the scores.")
        return layout

    def rebuilt(self, planes: Maps) -> Any:
        like = leaves(self.nest)
        return replaced(
            self.nest, {key: each.from_planes(planes[key], like[key]) for key, each in self.layouts.items()}
        )
