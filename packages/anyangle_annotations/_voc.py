"""Pascal VOC: an XML file for each image, and lists of names for the splits."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from anyangle_annotations._boxes import outlined_object, turned_object
from anyangle_annotations._images import by_stem


def voc_folder(path: Path) -> Path | None:
    """Where the XML files lie, for their folder, the data set's, or a list in `ImageSets`."""
    roots = (
        [path] if path.is_dir() else [above.parent for above in path.absolute().parents if above.name == "ImageSets"]
    )
    folders = (folder for root in roots for folder in (root / "Annotations", root / "annotations", root))
    return next((folder for folder in folders if any(_files_in(folder))), None)


def _files_in(folder: Path) -> list[Path]:
    found = folder.glob("*.xml", case_sensitive=False)
    return sorted(file for file in found if not file.name.startswith(".") and not file.name.endswith(".aux.xml"))


def read_voc(path: Path, folder: Path, images: Path | None) -> dict[str, Any]:
    """The classes are those of all splits, so that each has the same indices."""
    parsed = {file.stem: _parse(file) for file in _files_in(folder)}
    names = sorted({name for _, objects in parsed.values() for name, _ in objects})
    stems = list(parsed)
    if path.is_file():
        lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines())
        stems = [line if line in parsed else line.split()[0] for line in lines if line]
    known = by_stem([*filter(None, [images]), folder, *(folder.parent / name for name in ("JPEGImages", "images"))])
    data: dict[str, Any] = {"images": [], "annotations": []}
    for number, stem in enumerate(dict.fromkeys(stems), 1):
        if stem not in parsed:
            raise ValueError(f"it lists {stem}, and {folder} holds no {stem}.xml")
        image, objects = parsed[stem]
        # The name inside the file is often stale.
        if (found := known.get(stem) or known.get(Path(image["file_name"].replace("\\", "/")).stem)) is None:
            raise ValueError(f"no image was found for {folder / stem}.xml")
        data["images"].append(image | {"id": number, "file_name": str(found)})
        data["annotations"] += [
            each | {"image_id": number, "category_id": names.index(name) + 1} for name, each in objects
        ]
    return data | {"categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)]}


def _parse(file: Path) -> tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]:
    try:
        root = ElementTree.parse(file).getroot()
        size = {side: (root.findtext(f"size/{side}") or "").strip() or None for side in ("width", "height")}
        objects = [((each.findtext("name") or "").strip(), _object(each)) for each in root.findall("object")]
        if not all(name for name, _ in objects):
            raise ValueError("an object has no name")
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"in {file}, {error}") from error
    return {"file_name": root.findtext("filename") or "", **size}, [(name, each) for name, each in objects if each]


def _object(element: ElementTree.Element) -> dict[str, Any]:
    """Empty for a box without an area, which a stray click leaves."""

    def numbers(parent: str, *names: str) -> list[float]:
        if None in (texts := [element.findtext(f"{parent}/{name}") for name in names]):
            raise ValueError(f"an object has no {parent} with {', '.join(names)}")
        return [float(text or "") for text in texts]

    flags = {"ignore": (element.findtext("difficult") or "").strip().lower() in ("1", "true")}
    if element.find("robndbox") is not None:
        x, y, width, height, radians = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return turned_object(x, y, width, height, math.degrees(radians)) | flags
    if len(polygon := [float(point.text or "") for point in element.findall("polygon/*") if point.tag[0] in "xy"]) >= 6:
        return outlined_object(polygon) | flags
    left, top, right, bottom = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
    if left == right or top == bottom:
        return {}
    left, top = max(left - 1, 0), max(top - 1, 0)  # VOC counts pixels from 1, and includes both ends.
    return {"bbox": [left, top, right - left, bottom - top]} | flags
