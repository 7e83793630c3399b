"""Where a data set's images lie."""

# pathlib would break iopath's prefixes.
# ruff: noqa: PTH100, PTH112, PTH117, PTH118, PTH119, PTH120, PTH122

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote

_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".heic", ".avif", ".jp2", ".mpo")


def by_stem(folders: Sequence[Path], is_deep: bool = False) -> dict[str, Path]:
    """The images by their relative paths without the extension. An earlier folder comes first."""
    found: dict[str, Path] = {}
    for folder in reversed(folders):
        own: dict[str, Path] = {}
        for file in sorted(folder.glob("**/*" if is_deep else "*")):
            if file.suffix.lower() in _SUFFIXES and not file.name.startswith("."):
                other = own.setdefault(file.relative_to(folder).with_suffix("").as_posix(), file.absolute())
                if other != file.absolute():
                    raise ValueError(f"{other} and {file.name} would share one file of annotations")
        found |= own
    return found


def usual_folders(annotations: str) -> list[str]:
    """Beside the file (Roboflow), in images/ (Label Studio), in ../images/ (CVAT) or in ../train2017/ (COCO)."""
    folder, name = os.path.split(annotations)
    folders = [folder, os.path.join(folder, "images")]
    if os.path.basename(os.path.abspath(folder)) == "annotations":
        root = os.path.dirname(folder) if "://" in folder else os.path.join(folder, os.pardir)
        subset = re.sub(r"^(instances|person_keypoints)_", "", os.path.splitext(name)[0])
        folders += [os.path.join(root, "images", subset), os.path.join(root, "images"), os.path.join(root, subset)]
    return folders


def find_images(names: Iterable[str], folders: Sequence[str], is_file: Callable[[str], bool]) -> dict[str, str]:
    """The path for each file name. A name that leads nowhere starts from the first folder."""
    paths = {name: _find(name, folders, is_file) for name in names}
    owners: dict[str, str] = {}
    for name, path in paths.items():
        owner = owners.setdefault(os.path.normpath(path), name)
        if os.path.normpath(owner) != os.path.normpath(name):
            raise ValueError(f"The images {owner} and {name} both lead to {path}. Keep them in folders of those names.")
    return paths


def _find(name: str, folders: Sequence[str], is_file: Callable[[str], bool]) -> str:
    is_web_address = name.startswith(("http://", "https://"))  # iopath would download it.
    written = os.path.join(folders[0] or ("." if is_web_address else ""), name)
    if is_file(written):
        return written
    # With its folder in place, the file is just missing, and one of its name elsewhere is another image.
    if "/" in name.removeprefix("./") and not os.path.isabs(name) and os.path.isdir(os.path.dirname(written)):
        return written
    for ending in _endings(name):
        found = [path for folder in folders if is_file(path := os.path.join(folder, ending))]
        if len(found) > 1:
            raise ValueError(
                f"The image {name} may be {' or '.join(found)}. Say which, as in annotations.json::folder."
            )
        if found:
            return found[0]
    return written


def _endings(name: str) -> Iterator[str]:
    """Of a path or address on the labelling server, the longest first."""
    address, _, query = name.partition("?")
    decoded = parse_qs(query).get("d", [unquote(address)])[0]  # Label Studio serves local files as ?d=path.
    for spelling in dict.fromkeys((name, decoded)):
        parts = [part for part in spelling.split("/") if part not in ("", ".", "..")]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))
