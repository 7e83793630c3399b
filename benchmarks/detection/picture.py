"""Draw one test scene at four turns: the plain detector, and the same weights in the wrapper."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.patches import Rectangle

from anyangle_detectron2 import Trainer
from rows import trained
from scenes import DIGITS

LOWEST_SCORE = 0.5


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that train.py filled")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    figure, grid = plt.subplots(2, 4, figsize=(9, 4.9), layout="constrained")
    colours = plt.get_cmap("Set1")
    for row, panels in zip(("plain", "plain, wrapped"), grid, strict=True):
        cfg, model = trained(args.work, "digits", row, "test_0")
        (scene,) = next(iter(Trainer.build_test_loader(cfg, cfg.DATASETS.TEST[0])))
        panels[0].set_ylabel(row.removeprefix("plain, "), size=13)
        for quarters, panel in enumerate(panels):
            image = scene["image"].rot90(quarters, (1, 2))
            found = model([{"image": image}])[0]["instances"]
            found = found[found.scores > LOWEST_SCORE]
            panel.imshow(image.permute(1, 2, 0), extent=(0, image.shape[2], image.shape[1], 0))
            panel.set(xticks=[], yticks=[], title=f"{90 * quarters}°" if row == "plain" else "")
            for (left, top, right, bottom), digit, score in zip(
                found.pred_boxes.tensor.tolist(), found.pred_classes.tolist(), found.scores.tolist(), strict=True
            ):
                panel.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=colours(digit)))
                ground = {"color": colours(digit), "pad": 1}
                panel.text(left, top - 2, f"{DIGITS[digit]}: {score:.0%}", size=8, bbox=ground, clip_on=True)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
