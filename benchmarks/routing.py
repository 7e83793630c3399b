"""Accuracy against time for the plain model, ttach, FME and each way of routing. It needs the `dev` extra.

Methods are calibrated on some images and tested on others. They take turns, since a route's time depends on the image.
"""

import argparse
import copy
import io
import time
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import segmentation_models_pytorch as smp
import timm
import torch
import transformers
import ttach
from PIL import Image
from timm.data import ImageDataset, create_transform
from torch import Tensor, nn

from aerial import fine_tuned, read_scenes
from anyangle import FME, Route, calibrate, convert_model, orientation
from photos import accuracy, logits, read

DIAL = (1.2, 1.5, 2)
BATCHES = (1, 16, 64)
PLAIN = "plain"
TURNS = [ttach.Rotate90([0, 90, 180, 270])]

type Methods = dict[str, nn.Module]
type Points = dict[str, tuple[float, float]]


def best_ttach(plain: nn.Module, images: Tensor, labels: Tensor) -> tuple[str, nn.Module]:
    """Its merge is chosen on the test photos themselves, which can only favour it."""
    views = [logits(plain, images.rot90(turns, (2, 3))) for turns in range(4)]

    def score(choice: tuple[str, bool]) -> float:
        merger = ttach.base.Merger(choice[0], len(views))
        for view in views:
            merger.append(view.softmax(1) if choice[1] else view)
        return accuracy(merger.result, labels)

    merges = [(mode, True) for mode in ("mean", "gmean", "max", "tsharpen")] + [("mean", False), ("max", False)]
    mode, is_softmax = max(merges, key=score)
    model = nn.Sequential(plain, nn.Softmax(1)) if is_softmax else plain
    wrapper = ttach.ClassificationTTAWrapper(model, ttach.Compose(TURNS), mode)
    return f"ttach, {mode} of {'probabilities' if is_softmax else 'logits'}", wrapper


def with_equiadapt(plain: nn.Module, upright: Tensor, epochs: int = 20) -> nn.Module:
    """Its C4 canonicaliser, trained by its prior loss on the photos that our routers get."""
    from types import SimpleNamespace

    import equiadapt

    options = SimpleNamespace(beta=1.0, input_crop_ratio=0.9, resize_shape=64)
    network = equiadapt.ESCNNEquivariantNetwork((3, 64, 64), out_channels=8, kernel_size=5, num_layers=3)
    canonicaliser = equiadapt.GroupEquivariantImageCanonicalization(network, options, tuple(upright.shape[1:]))
    optimiser = torch.optim.AdamW(canonicaliser.parameters(), 3e-3)
    canonicaliser.device = upright.device
    with torch.enable_grad():
        for _ in range(epochs):
            for rows in torch.randperm(len(upright)).split(16):
                canonicaliser.get_groupelement(upright[rows])
                optimiser.zero_grad()
                canonicaliser.get_prior_regularization_loss().backward()
                optimiser.step()
    return nn.Sequential(canonicaliser, plain).eval()


def converted(plain: nn.Module, recipe: FME | Route, shown: Tensor | None = None) -> nn.Module:
    model = convert_model(copy.deepcopy(plain), recipe)
    return model if shown is None else calibrate(model, shown.split(16))


def measure(methods: Methods, images: Tensor, size: int) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The outputs, and the time against the first method."""
    outputs, seconds = defaultdict(list), defaultdict(float)
    for model in methods.values():
        model(images[:1])
    for chunk in images.split(max(size, 4)):
        for name, model in methods.items():
            start = time.perf_counter()
            outputs[name] += [model(batch) for batch in chunk.split(size)]
            seconds[name] += time.perf_counter() - start
    first = next(iter(seconds.values()))
    return {name: torch.cat(each) for name, each in outputs.items()}, {name: seconds[name] / first for name in methods}


def table(title: str, methods: Methods, images: Tensor, labels: Tensor, few: int, timed: dict[str, str]) -> Points:
    """All images run at batch 16. The rows in `timed` also run the first few at 1 and 64, against a peer's row."""
    outputs, times = measure(methods, images, 16)
    some = {name: model for name, model in methods.items() if name in (PLAIN, *timed, *timed.values())}
    columns = [times if size == 16 else measure(some, images[: max(few, size)], size)[1] for size in BATCHES]
    print(f"\n| {title} | top-1 % | {' | '.join(f'batch {size}' for size in BATCHES)} |\n" + "|---" * 5 + "|")
    for row in methods:
        cells = [f"{each[row]:.2f}×" if row in each else "" for each in columns]
        if row in timed:
            cells = [f"{cell} ({each[timed[row]] / each[row]:.2f}×)" for cell, each in zip(cells, columns, strict=True)]
        print(f"| {row} | {accuracy(outputs[row], labels):.1f} | {' | '.join(cells)} |", flush=True)
    return {row: (times[row], accuracy(outputs[row], labels)) for row in methods}


def pictures(folder: Path, side: int) -> Tensor:
    data = ImageDataset(str(folder), input_img_mode="RGB", transform=create_transform(side))
    return torch.stack([data[index][0] for index in range(min(len(data), 48))])


def on_photos(name: str, options: argparse.Namespace) -> Points:
    plain = timm.create_model(name, pretrained=True).eval()
    photos, classes = read(options.photos, plain)
    shown, images, labels = photos[::2], photos[1::2].contiguous(), classes[1::2]
    peer, wrapper = best_ttach(plain, images, labels)
    methods = {PLAIN: plain, peer: wrapper, "`FME()`": converted(plain, FME())}
    methods['`Route(by="confidence")`'] = converted(plain, Route(by="confidence"))
    if options.equiadapt and name == "resnet18":
        methods["equiadapt"] = with_equiadapt(plain, shown)
    dial = {f"`Route(cost={cost:g})`": converted(plain, Route(cost=cost), shown) for cost in DIAL}
    points = table(f"`{name}`, photos", methods | dial, images, labels, 48, dict.fromkeys(list(dial)[1:], peer))
    if options.others:
        others = pictures(options.others, images.shape[-1])
        for size in BATCHES[:2]:
            times = measure({PLAIN: plain, peer: wrapper} | dict(list(dial.items())[1:]), others, size)[1]
            print(f"Other photos, batch {size}:", ", ".join(f"{row} {each:.2f}×" for row, each in times.items()))
    return points


def on_scenes(options: argparse.Namespace) -> Points:
    scenes = read_scenes(options.aerial)
    plain, (shown, _) = fine_tuned(*scenes["train"], options.weights), scenes["calibrate"]
    methods, timed = {PLAIN: plain, '`Route(by="content")`': converted(plain, Route(by="content"))}, {}
    timed['`Route(by="content")`'] = PLAIN
    for views, transforms in (("c4", TURNS), ("d4", [ttach.HorizontalFlip(), *TURNS])):
        peer, row = f"ttach, mean of {views}", f'`Route("{views}", by="agreement")`'
        methods[peer] = ttach.ClassificationTTAWrapper(plain, ttach.Compose(transforms))
        methods[row] = converted(plain, Route(views, "agreement"))
        methods[f"{row}, calibrated"] = converted(plain, Route(views, "agreement"), shown)
        timed |= {row: peer, f"{row}, calibrated": peer}
    return table("`resnet18`, aerial scenes", methods, *scenes["test"], 128, timed)


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def on_a_transformer(options: argparse.Namespace) -> None:
    """ttach runs only for its time."""
    host = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    photos, classes = read(options.photos, timm.create_model("vit_base_patch16_224"))  # It scales them alike.
    shown, images, labels = photos[::2], photos[1::2].contiguous(), classes[1::2]
    methods = {PLAIN: Logits(host), "routed": Logits(converted(host, Route(router="resnet18"), shown))}
    turned = torch.stack([image.rot90(index, (1, 2)) for index, image in enumerate(images)])
    scores = accuracy(logits(methods[PLAIN], images), labels), accuracy(logits(methods["routed"], turned), labels)
    print("\nViT-B: {:.1f}% upright, and {:.1f}% turned and routed".format(*scores), flush=True)
    methods["ttach"] = ttach.ClassificationTTAWrapper(methods[PLAIN], ttach.Compose(TURNS))
    for size in BATCHES:
        times = measure(methods, turned[: max(size, 32)], size)[1]
        print(f"batch {size}: {times['routed']:.2f}× ({times['ttach'] / times['routed']:.2f}×)", flush=True)


def by_content(options: argparse.Namespace) -> None:
    def as_jpeg(picture: Image.Image) -> Image.Image:
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        return Image.open(file)

    unet, transform = smp.Unet("resnet18", encoder_weights=None).eval(), create_transform(128)
    methods = {PLAIN: unet, "content": converted(unet, Route(by="content"))}
    images = read_scenes(options.aerial)["test"][0][:128]
    print("\nU-Net by content:", *(f"{measure(methods, images, size)[1]['content']:.2f}×" for size in BATCHES))
    for folder in (options.aerial, options.photos):
        data = ImageDataset(str(folder), input_img_mode="RGB")
        originals = [data[index][0] for index in range(len(data))]
        both = [torch.stack([transform(each) for each in copies]) for copies in (originals, map(as_jpeg, originals))]
        before, after = (orientation(methods["content"], each).degrees for each in both)
        print(f"{folder.name}: the same view wins for {(before == after).float().mean():.1%} of the JPEG copies")


def draw(panel: plt.Axes, title: str, points: Points) -> None:
    if dial := [points.pop(row) for row in list(points) if "cost=" in row]:
        panel.plot(*zip(*dial, strict=True), "o-", label=f"Route, cost {DIAL[0]} to {DIAL[-1]}")
    for (row, point), marker in zip(points.items(), "*sv^D<>P", strict=False):
        panel.plot(*point, marker, markersize=8, label=row.replace("`", ""))
    panel.set(title=title, xlabel="time against the plain model, batch 16", ylabel="top-1 %")
    panel.grid(alpha=0.3)
    panel.legend(fontsize=7)


@torch.no_grad()
def main() -> None:
    parts = ["aerial", "resnet18", "resnet50", "vit", "content"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="ImageNet photos, in folders named by WordNet id")
    parser.add_argument("aerial", type=Path, help="RSSCN7, in a folder for each class")
    parser.add_argument("--others", type=Path, help="photos of another kind, on which the routers are only timed")
    parser.add_argument("--weights", type=Path, default=Path("aerial.pt"), help="keeps the fine-tuned model")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--plot", type=Path, default=Path("routing.png"))
    parser.add_argument("--equiadapt", action="store_true", help="add its row; needs `pip install equiadapt`")
    options = parser.parse_args()
    torch.manual_seed(0)
    if drawn := [part for part in options.only if part in parts[:3]]:
        figure, panels = plt.subplots(
            1, len(drawn), figsize=(4.2 * len(drawn), 4.2), layout="constrained", squeeze=False
        )
        for part, panel in zip(drawn, panels[0], strict=True):
            points = on_scenes(options) if part == "aerial" else on_photos(part, options)
            draw(
                panel, "resnet18, aerial scenes" if part == "aerial" else f"{part}, photos at any quarter turn", points
            )
            figure.savefig(options.plot, dpi=100)
    if "vit" in options.only:
        on_a_transformer(options)
    if "content" in options.only:
        by_content(options)


if __name__ == "__main__":
    main()
