"""The cost of the FME backbone against the plain one, through the configs."""

from collections.abc import Iterator

import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

from anyangle_detectron2 import add_anyangle_config, config_file
from benchmarks.speed.measure import Bench, inference, training_step
from benchmarks.tables import Row, ratio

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


def cost(bench: Bench, plain: torch.nn.Module, ours: torch.nn.Module, size: tuple[int, ...], trains: bool) -> str:
    run, images = training_step if trains else inference, bench.randn(*size)
    times = bench.times({"plain": run(bench.place(plain), images), "ours": run(bench.place(ours), images)})
    return ratio(times["ours"] / times["plain"], at_most=4.2)


def table(bench: Bench) -> Iterator[Row]:
    cases = [*((size, False) for size in SIZES), (SIZES[1], True)]
    titles = [f"{'training, ' * trains}{size[0]} × {size[2]}×{size[3]}" for size, trains in cases]
    yield ["backbone", *titles, f"with its FPN, {titles[1]}"]
    for name, options in BACKBONES.items():
        plain, ours = backbone(options, False), backbone(options, True)
        cells = [cost(bench, plain.bottom_up, ours.bottom_up, *case) for case in cases]
        yield [name, *cells, cost(bench, plain, ours, SIZES[1], False)]
