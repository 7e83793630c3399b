"""From any of the formats to strict COCO."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from anyangle_annotations._exports import enclose_turned_boxes, tidy
from anyangle_annotations._images import find_images, usual_folders
from anyangle_annotations._voc import read_voc, voc_folder
from anyangle_annotations._yolo import read_yolo, yolo_folder


def is_annotations(path: str) -> bool:
    return Path(path).is_file() or bool(voc_folder(Path(path)) or yolo_folder(Path(path)))


def read_annotations(
    path: str,
    images: str | None,
    size_of: Callable[[str], Sequence[int]],
    is_file: Callable[[str], bool] = os.path.isfile,
    local_path: str | None = None,
) -> dict[str, Any]:
    """A COCO data set in which each `file_name` is a path, and a rotated box is a `rotated_bbox` beside its `bbox`.

    Args:
        path: A COCO file. For Pascal VOC, the folder or a split's list in `ImageSets`. For YOLO, a split's folder.
        images: Their folder, if it is not where the format or its tools put it.
        size_of: Gives the height and width of the image at a path, where the annotations leave them out.
        is_file, local_path: For annotations that lie on another file system.
    """
    local, folder, kind = Path(local_path or path), Path(images) if images else None, "COCO"
    if not local.exists():
        raise ValueError(f"The annotations {path} do not exist.")
    try:
        if local.suffix.lower() != ".json" and (found := voc_folder(local)):
            kind = "Pascal VOC"
            data = read_voc(local, found, folder)
        elif local.is_dir() or local.suffix.lower() in (".yaml", ".yml"):
            kind = "YOLO" if (found := yolo_folder(local)) else "any known"
            if found is None:
                raise ValueError("name a COCO file, a folder of XML files, or one split's folder of YOLO labels")
            data = read_yolo(found, folder, size_of)
        else:
            data = json.loads(local.read_bytes())
        tidy(data)
    except KeyError as error:
        raise ValueError(f"{path} is not in {kind} format: the field {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is not in {kind} format: {error}.") from error
    if kind == "COCO":
        paths = find_images(
            (image["file_name"] for image in data["images"]), [images] if images else usual_folders(path), is_file
        )
    for image in data["images"]:
        image["file_name"] = paths[image["file_name"]] if kind == "COCO" else image["file_name"]
        if not (image["width"] and image["height"]):
            image["height"], image["width"] = size_of(image["file_name"])
    enclose_turned_boxes(data)
    return data
