"""Rotation augmentation. Detectron2's own needs OpenCV, inflates boxes, and labels the blank corners as class 0."""

import functools
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from numpy.typing import NDArray

from anyangle.extend import Pair, View, apply_view, check_choice, inverse, move_boxes, move_points, size_in_view, turned


class Turn(transforms.Transform):  # type: ignore[misc]
    """Anticlockwise. The nearest quarter turn is exact, and the rest is a tilt within that canvas."""

    def __init__(self, size: Pair, degrees: float) -> None:
        self.size, self.degrees = size, degrees
        self.view = turned(View(), False, degrees)
        self._move = functools.partial(move_points, self.view, size)

    def apply_image(self, image: NDArray[Any]) -> NDArray[Any]:
        channels = torch.from_numpy(np.atleast_3d(image).astype(np.float32)).permute(2, 0, 1)
        channels = apply_view(self.view, channels[None])[0]
        if np.issubdtype(image.dtype, np.integer):
            channels = channels.round()
        return channels.permute(1, 2, 0).numpy().astype(image.dtype).reshape(*channels.shape[1:], *image.shape[2:])

    def apply_segmentation(self, labels: NDArray[Any], outside: int = 0) -> NDArray[Any]:
        padded = np.pad(labels, ((0, 1), (0, 1)), constant_values=outside)
        return padded[self._nearest_pixels]

    @functools.cached_property
    def _nearest_pixels(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The row and column that each pixel comes from, or -1."""
        size = size_in_view(self.view, self.size)
        centres = torch.stack(torch.meshgrid(torch.arange(size[1]), torch.arange(size[0]), indexing="xy"), -1) + 0.5
        sources = move_points(inverse(self.view), size, move_points(View(tilt=-self.view.tilt), size, centres))
        columns, rows = sources.floor().long().numpy().transpose(2, 0, 1)
        is_inside = (rows >= 0) & (rows < self.size[0]) & (columns >= 0) & (columns < self.size[1])
        return np.where(is_inside, rows, -1), np.where(is_inside, columns, -1)

    def apply_coords(self, coords: NDArray[Any]) -> NDArray[Any]:
        return self._move(torch.tensor(coords, dtype=torch.float64)).numpy()

    def apply_box(self, boxes: NDArray[Any]) -> NDArray[Any]:
        return move_boxes(self._move, torch.tensor(boxes, dtype=torch.float64).reshape(-1, 4)).numpy()

    def apply_rotated_box(self, boxes: NDArray[Any]) -> NDArray[Any]:
        return move_boxes(self._move, torch.tensor(boxes, dtype=torch.float64)).numpy()


class RandomTurn(transforms.Augmentation):  # type: ignore[misc]
    """Turns the image by a random quarter turn (`"quarter"`) or by any angle (`"any"`).

    Args:
        ignore_value: The semantic label of the blank corners.
    """

    def __init__(self, angles: str = "any", ignore_value: int = 255) -> None:
        check_choice("rotation", angles, ("none", "quarter", "any"))
        self.angles, self.ignore_value = angles, ignore_value

    def get_transform(self, image: NDArray[Any]) -> Turn:
        degrees = np.random.uniform(0, 360) if self.angles != "none" else 0.0
        return Turn(image.shape[:2], degrees if self.angles == "any" else degrees // 90 * 90)

    def __call__(self, aug_input: Any) -> Turn:
        labels = getattr(aug_input, "sem_seg", None)
        turn = super().__call__(aug_input)
        if labels is not None:
            labels = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(self.ignore_value)))
            aug_input.sem_seg = turn.apply_segmentation(labels, self.ignore_value)
        return turn
