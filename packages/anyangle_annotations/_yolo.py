"""YOLO: a text file for each image, whose lines hold a class and then fractions of the image's sides."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from anyangle_annotations._boxes import outlined_object, turned_object
from anyangle_annotations._images import by_stem

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LEVELS_UP = 3
_FARTHEST = 1.5
"""A rotated box may reach beyond the image. Pixels in place of fractions reach much further."""


def yolo_folder(path: Path) -> Path | None:
    """Where the label files lie, for their folder, that of their images, or the one that holds both."""
    if not path.is_dir():
        return None
    folders = (path / "labels", _swapped(path.absolute(), "images", "labels"), path)
    return next((folder for folder in folders if folder.is_dir() and _files_in(folder)), None)


def _swapped(folder: Path, old: str, new: str) -> Path:
    parts = list(folder.parts)
    if old in parts[-_LEVELS_UP:]:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _files_in(folder: Path) -> list[Path]:
    others = (*_NAME_FILES, "readme.txt", "readme.dataset.txt", "readme.roboflow.txt")
    return sorted(file for file in folder.rglob("*.txt") if file.name.lower() not in others and file.name[0] != ".")


def _settings(folder: Path) -> dict[str, Any]:
    """From the nearest data set file, or list of names."""
    for above in (folder, *folder.parents[:_LEVELS_UP]):
        for file in sorted([*above.glob("*.yaml"), *above.glob("*.yml")]):
            if isinstance(settings := yaml.safe_load(file.read_bytes()), dict) and "names" in settings:
                return settings
        for file in filter(Path.is_file, (above / name for name in _NAME_FILES)):
            return {"names": [line.strip() for line in file.read_text(encoding="utf-8-sig").rstrip().splitlines()]}
    raise ValueError(f"no data.yaml with names, or classes.txt, lies in or above {folder}")


def read_yolo(folder: Path, images: Path | None, size_of: Callable[[str], Sequence[int]]) -> dict[str, Any]:
    """An image without a label file has no objects."""
    folder = folder.absolute()
    settings = _settings(folder)
    names = settings["names"] if isinstance(settings["names"], dict) else dict(enumerate(settings["names"]))
    files = {file.relative_to(folder).with_suffix("").as_posix(): file for file in _files_in(folder)}
    choices = [
        by_stem([each], is_deep=True) for each in (*filter(None, [images]), _swapped(folder, "labels", "images"))
    ]
    known = max(choices, key=lambda each: len(each.keys() & files.keys()))
    if strays := [file for stem, file in files.items() if stem not in known]:
        raise ValueError(f"no image was found for {strays[0]}")
    rows = {stem: _rows(file, names) for stem, file in files.items()}
    are_rotated = all(len(values) == 8 for _, values in itertools.chain(*rows.values()))
    data: dict[str, Any] = {"images": [], "annotations": []}
    for number, (stem, image) in enumerate(known.items(), 1):
        height, width = size_of(str(image))
        data["images"].append({"id": number, "file_name": str(image), "height": height, "width": width})
        for label, values in rows.get(stem, ()):
            found = _object(values, (width, height), are_rotated, settings.get("kpt_shape"), files[stem])
            data["annotations"].append(found | {"image_id": number, "category_id": label + 1})
    points = (
        {"keypoints": [str(each) for each in range(1, settings["kpt_shape"][0] + 1)]} if "kpt_shape" in settings else {}
    )
    if points and (flip := settings.get("flip_idx")):
        points["keypoint_flip_map"] = [[str(a + 1), str(b + 1)] for a, b in enumerate(flip) if a < b]  # type: ignore[misc]
    return data | {"categories": [{"id": index + 1, "name": name, **points} for index, name in names.items()]}


def _rows(file: Path, names: dict[int, Any]) -> list[tuple[int, list[float]]]:
    rows = []
    for number, line in enumerate(file.read_text(encoding="utf-8-sig").splitlines(), 1):
        try:
            if numbers := [float(word) for word in line.split()]:
                if numbers[0] not in names:
                    raise ValueError(f"the class {numbers[0]:g} is none of the {len(names)} that have names")
                rows.append((int(numbers[0]), numbers[1:]))
        except ValueError as error:
            raise ValueError(f"on line {number} of {file}, {error}") from error
    return rows


def _object(
    values: list[float], sides: tuple[int, int], is_rotated: bool, points: Sequence[int] | None, file: Path
) -> dict[str, Any]:
    is_box = len(values) == 4 + math.prod(points) if points else len(values) in (4, 5)  # A fifth is a score.
    if not is_box and (points or len(values) < 6 or len(values) % 2):
        raise ValueError(f"a line of {file} has {len(values)} numbers after its class, which make no box or polygon")
    if max(map(abs, values[:4] if is_box else values)) > _FARTHEST:
        raise ValueError(f"{file} holds {max(values):g}, where fractions of the image's sides are due")
    pixels = [value * side for value, side in zip(values, itertools.cycle(sides))]
    if is_box:
        x, y, width, height = pixels[:4]
        marks = itertools.batched(values[4:], points[1]) if points else ()
        keypoints = [
            value for px, py, *seen in marks for value in (px * sides[0], py * sides[1], *(seen or [2 * (px > 0)]))
        ]
        return {"bbox": [x - width / 2, y - height / 2, width, height], "keypoints": keypoints}
    first, second, third, fourth = (
        complex(*pair) for pair in itertools.batched(pixels[:8] + pixels[:2] * (len(pixels) == 6), 2)
    )
    across, down = second - first, third - second
    is_rectangle = (
        abs(first + third - second - fourth) + abs((across.conjugate() * down).real) / max(abs(across), abs(down), 1)
        < 2
    )
    if not (is_rotated and is_rectangle):
        return outlined_object(pixels)
    centre = (first + third) / 2
    return turned_object(
        centre.real, centre.imag, abs(across), abs(down), math.degrees(math.atan2(across.imag, across.real))
    )
