"""A detector that needs no training: each value in an image's first channel is one object."""

import torch


def scene(height, width, boxes):
    image = torch.zeros(2, height, width)
    for number, (left, top, right, bottom) in enumerate(boxes, 1):
        image[0, top:bottom, left:right] = number
        image[0, top, left] = 0  # So that its mask shows its turn.
    image[1] = torch.rand(height, width, generator=torch.Generator().manual_seed(0))
    return image


def find_blobs(image):
    """Its scores depend on the orientation, and the pixels of the second channel."""
    values = [value for value in image[0].unique().tolist() if value]
    masks = torch.stack([image[0] == value for value in values]) if values else torch.zeros(0, *image.shape[1:]) > 0
    places = [mask.nonzero().flip(1) for mask in masks]
    return {
        "boxes": [[*each.amin(0).tolist(), *(each.amax(0) + 1).tolist()] for each in places],
        "scores": [0.5 + 0.4 * image[1, each[0, 1], each[0, 0]].item() for each in places],
        "labels": [int(value) % 2 for value in values],
        "masks": masks,
    }


def turned_once(found, width):
    """An anticlockwise quarter turn takes (x, y) to (y, width − x)."""
    turned = dict(found)
    for key in found.keys() & {"boxes", "mask_boxes"}:
        left, top, right, bottom = found[key].T
        turned[key] = torch.stack([top, width - right, bottom, width - left], 1)
    if "masks" in found:
        masks = found["masks"]
        turned["masks"] = [mask.rot90() for mask in masks] if isinstance(masks, list) else masks.rot90(1, (-2, -1))
    if "keypoints" in found:
        x, y, seen = found["keypoints"].unbind(-1)
        turned["keypoints"] = torch.stack([y, width - x, seen], -1)
    return turned
