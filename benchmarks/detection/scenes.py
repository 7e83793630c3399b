"""The benchmark's data sets, written in COCO format: scenes of MNIST digits, and BCCD."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from anyangle_detectron2._data.rotation import Turn

TURNS = ("0", "90", "180", "270", "any")
SCENE = 128
DIGITS = [str(digit) for digit in range(9)]  # A 9 is a turned 6.
CELLS = ["Platelets", "RBC", "WBC"]


def _write(folder: Path, name: str, classes: list[str], scenes) -> None:
    (folder / name).mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, (image, objects) in enumerate(scenes):
        file_name = f"{name}/{number}.png"
        Image.fromarray(image).save(folder / file_name, compress_level=1)
        images.append({"id": number, "file_name": file_name, "height": image.shape[0], "width": image.shape[1]})
        annotations += [{"image_id": number, **each} for each in objects]
    categories = [{"id": index + 1, "name": each} for index, each in enumerate(classes)]
    (folder / f"{name}.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def _angle(turn: str, number: int) -> float:
    return np.random.default_rng(number).uniform(0, 360) if turn == "any" else float(turn)


def _scene(images: np.ndarray, labels: np.ndarray, seed: tuple[int, int], degrees: float):
    """Three to five digits on a noisy ground. It is drawn turned, so it has no blank corners and exact masks."""
    random = np.random.default_rng(seed)
    ground = random.uniform(0, 70, (6, 6, 3)).astype(np.uint8)
    canvas = np.asarray(Image.fromarray(ground).resize((SCENE, SCENE), Image.BICUBIC)) + random.normal(
        0, 8, (SCENE, SCENE, 3)
    )
    turn = Turn((SCENE, SCENE), degrees)
    canvas = np.rot90(canvas, turn.view.turns)
    centres, objects = [], []
    for _ in range(random.integers(3, 6)):
        spots = random.uniform(-44, 44, (200, 2))
        free = [spot for spot in spots if np.hypot(*spot) < 44 and all(np.hypot(*(spot - at)) > 30 for at in centres)]
        if not free:
            break
        centres.append(free[0])
        index, size = random.integers(len(images)), int(random.integers(30, 45))
        layer = Image.new("L", (SCENE, SCENE))
        corner = tuple((free[0] + (SCENE - size) / 2).round().astype(int))
        layer.paste(Image.fromarray(images[index]).resize((size, size), Image.BILINEAR), corner)
        ink = turn.apply_image(np.asarray(layer))[..., None] / 255
        canvas = canvas * (1 - ink) + ink * random.uniform(140, 255, 3)
        mask = rle.encode(np.asfortranarray(ink[..., 0] > 0.3).astype(np.uint8))
        objects.append(
            {
                "category_id": int(labels[index]) + 1,
                "bbox": rle.toBbox(mask).tolist(),
                "area": float(rle.area(mask)),
                "segmentation": {"size": mask["size"], "counts": mask["counts"].decode()},
            }
        )
    return canvas.clip(0, 255).astype(np.uint8), objects


def write_digits(mnist: Path, folder: Path) -> None:
    """Validation scenes use the last 10,000 of MNIST's training digits, and test scenes its test digits."""
    data = np.load(mnist)
    splits = {
        "train": (data["x_train"][:50000], data["y_train"][:50000], 4000),
        "val": (data["x_train"][50000:], data["y_train"][50000:], 200),
        "test": (data["x_test"], data["y_test"], 200),
    }
    for seed, (split, (images, labels, count)) in enumerate(splits.items()):
        images, labels = images[labels < 9], labels[labels < 9]
        for turn in TURNS[:1] if split == "train" else TURNS:
            numbers = range(4 * count if (split, turn) == ("test", "any") else count)  # The closest comparison.
            scenes = (_scene(images, labels, (seed, number), _angle(turn, number)) for number in numbers)
            _write(folder, f"{split}_{turn}", DIGITS, scenes)


def _smear(bccd: Path, name: str, degrees: float):
    """At half size. A tilted box goes around its inscribed ellipse, which suits round cells."""
    image = np.asarray(Image.open(bccd / "JPEGImages" / f"{name}.jpg").convert("RGB").reduce(2))
    turn = Turn(image.shape[:2], degrees)
    image = turn.apply_image(image)
    objects = []
    for cell in ElementTree.parse(bccd / "Annotations" / f"{name}.xml").iter("object"):
        box = np.array([float(cell.findtext(f"bndbox/{edge}")) / 2 for edge in ("xmin", "ymin", "xmax", "ymax")])
        left, top, right, bottom = turn.apply_box(box)[0].clip(0, image.shape[1::-1] * 2).tolist()
        if right > left and bottom > top:
            category = CELLS.index(cell.findtext("name")) + 1
            objects.append({"category_id": category, "bbox": [left, top, right - left, bottom - top]})
    return image, objects


def write_bccd(bccd: Path, folder: Path) -> None:
    for split in ("train", "val", "test"):
        names = (bccd / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
        for turn in TURNS[:1] if split == "train" else TURNS:
            smears = (_smear(bccd, name, _angle(turn, number)) for number, name in enumerate(names))
            _write(folder, f"{split}_{turn}", CELLS, smears)
