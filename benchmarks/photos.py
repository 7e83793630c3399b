"""Pretrained ResNets on labelled photos, without fine-tuning: the ensemble at each turn, and FRPC's calibration."""

import argparse
import copy
import statistics
from pathlib import Path

import timm
import torch
from timm.data import ImageDataset, ImageNetInfo, create_transform, resolve_model_data_config
from torch import Tensor, nn

from anyangle import FME, FRPC, calibrate, convert_model, revert_model

CALIBRATION_PHOTOS = 128
SPLITS = (0, 1, 2)


def read(folder: Path, model: nn.Module) -> tuple[Tensor, Tensor]:
    labels = {name: index for index, name in enumerate(ImageNetInfo().label_names())}
    transform = create_transform(**resolve_model_data_config(model))
    data = ImageDataset(str(folder), class_map=labels, input_img_mode="RGB", transform=transform)
    images, targets = zip(*(data[index] for index in range(len(data))), strict=True)
    return torch.stack(images), torch.tensor(targets)


def logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(8)])


def accuracy(scores: Tensor, labels: Tensor) -> float:
    return 100 * (scores.argmax(1) == labels).float().mean().item()


def ensemble_table(name: str, plain: nn.Module, images: Tensor, labels: Tensor) -> None:
    print("\n| model | upright | 90° | 180° | 270° | largest change of a logit |\n" + "|---" * 6 + "|")
    for title, model in ((name, plain), (f"{name}_fme", convert_model(copy.deepcopy(plain), FME()))):
        scores = [logits(model, images.rot90(turns, (2, 3))) for turns in range(4)]
        change = max((each - scores[0]).abs().max().item() for each in scores)
        print(f"| {title} | {' | '.join(f'{accuracy(each, labels):.1f}' for each in scores)} | {change:.2g} |")


def calibration_table(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    print("\n| split | plain | converted | calibrated | reverted bit for bit |\n" + "|---" * 5 + "|")
    original, rows = logits(model, images), []
    for seed in SPLITS:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
        shown, rest = order[:CALIBRATION_PHOTOS], order[CALIBRATION_PHOTOS:]
        scores = [original[rest], logits(convert_model(model, FRPC()), images[rest])]
        scores.append(logits(calibrate(model, images[shown].split(32)), images[rest]))
        is_same = torch.equal(logits(revert_model(model), images), original)
        rows.append([accuracy(each, labels[rest]) for each in scores])
        print(f"| {seed} | {' | '.join(f'{value:.1f}' for value in rows[-1])} | {is_same} |", flush=True)
    print(f"| mean | {' | '.join(f'{statistics.mean(column):.1f}' for column in zip(*rows, strict=True))} | |")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["ensemble", "calibration"])
    parser.add_argument("data", type=Path, help="ImageNet photos, in folders named by WordNet id")
    parser.add_argument("--model", default="resnet18")
    arguments = parser.parse_args()
    model = timm.create_model(arguments.model, pretrained=True).eval()
    images, labels = read(arguments.data, model)
    print(f"{arguments.model}, {len(images)} photos, top-1 %")
    if arguments.table == "ensemble":
        ensemble_table(arguments.model, model, images, labels)
    else:
        calibration_table(model, images, labels)


if __name__ == "__main__":
    main()
