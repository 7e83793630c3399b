"""The cost of the FME backbone against the plain one, through the configs."""

import sys
from pathlib import Path

import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

from anyangle_detectron2 import add_anyangle_config, config_file

sys.path.append(str(Path(__file__).parent.parent))
from timing import median_milliseconds

RESNET = ["MODEL.BACKBONE.NAME", "build_anyangle_resnet_fpn_backbone", "MODEL.ANYANGLE.TIMM.NAME", ""]
BACKBONES = {
    "Detectron2's ResNet-50": [*RESNET, "MODEL.RESNETS.OUT_FEATURES", ["res2", "res3", "res4", "res5"]],
    "timm's `resnet18`": ["MODEL.ANYANGLE.TIMM.NAME", "resnet18.a1_in1k"],
    "timm's `convnext_atto`": ["MODEL.ANYANGLE.TIMM.NAME", "convnext_atto", "MODEL.ANYANGLE.TIMM.PRETRAINED", False],
}
SIZES = ((1, 3, 256, 256), (2, 3, 480, 640), (1, 3, 800, 1216))


def backbone(options: list, has_ensemble: bool) -> torch.nn.Module:
    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(config_file("faster_rcnn.yaml"))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.ANYANGLE.FME.ENABLED", has_ensemble, *options])
    return build_model(cfg).backbone


def ratio(plain: torch.nn.Module, ours: torch.nn.Module, size: tuple[int, ...], is_training: bool) -> str:
    images = torch.randn(size)

    def run(network: torch.nn.Module) -> None:
        with torch.set_grad_enabled(is_training):
            maps = network.train(is_training)(images)
            if is_training:
                sum(each.mean() for each in maps.values()).backward()

    times = median_milliseconds({"plain": lambda: run(plain), "ours": lambda: run(ours)}, rounds=2)
    return f"{times['ours'] / times['plain']:.2f}×"


def main() -> None:
    cases = [*((size, False) for size in SIZES), (SIZES[1], True)]
    titles = [f"{'training, ' * trains}{size[0]} × {size[2]}×{size[3]}" for size, trains in cases]
    print(f"| backbone | {' | '.join(titles)} | with its FPN, {titles[1]} |\n{'|---' * (len(cases) + 2)}|")
    for name, options in BACKBONES.items():
        plain, ours = backbone(options, False), backbone(options, True)
        cells = [ratio(plain.bottom_up, ours.bottom_up, *case) for case in cases]
        print(f"| {name} | {' | '.join(cells)} | {ratio(plain, ours, SIZES[1], False)} |", flush=True)


if __name__ == "__main__":
    main()
