"""What each conversion costs in a whole model, against the plain one: eager, float32, on the CPU."""

import argparse
import functools

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyangle_timm  # noqa: F401
from timing import median_milliseconds

# The plain model, the converted one, the options of both, and those of the converted one alone.
PAIRS = [
    ("resnet18", "resnet18_fme", {}, {}),
    ("resnet50", "resnet50_fme", {}, {}),
    ("resnet18", "resnet18_fme", {"features_only": True}, {}),
    ("resnet18", "resnet18_fme", {}, {"fme_through": "layer3"}),
    ("resnet18", "resnet18_frpc", {}, {}),
    ("resnet18", "resnet18_frpc", {"drop_rate": 0.5}, {"split_dropout": True}),
    ("resnet50", "resnet50_frpc", {}, {}),
    ("mobilenetv3_large_100", "mobilenetv3_large_100_frpc", {}, {}),
    ("convnext_atto", "convnext_atto_frpc", {}, {}),
    ("zfnet_p", "zfnet_psrf", {}, {}),
]


@torch.no_grad()
def infer(model: nn.Module, images: Tensor) -> None:
    model.eval()(images)


def train(model: nn.Module, images: Tensor) -> None:
    model.zero_grad()
    output = model.train()(images)
    if isinstance(output, list):
        sum(level.mean() for level in output).backward()
    else:
        F.cross_entropy(output, torch.arange(len(images))).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| model | inference, batch 1 | inference, batch 16 | forward and backward, batch 8 |\n" + "|---" * 4 + "|")
    for plain, name, shared, own in PAIRS:
        models = {"plain": timm.create_model(plain, **shared), "ours": timm.create_model(name, **shared, **own)}
        cells = [", ".join([f"`{name}`", *(f"`{key}={value!r}`" for key, value in (shared | own).items())])]
        for run, batch in ((infer, 1), (infer, 16), (train, 8)):
            images = torch.randn(batch, 3, 224, 224)
            work = {key: functools.partial(run, model, images) for key, model in models.items()}
            times = median_milliseconds(work, rounds * (4 if batch == 1 else 1))
            cells.append(f"{times['ours'] / times['plain']:.2f}×")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
