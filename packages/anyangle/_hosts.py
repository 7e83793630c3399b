"""All that is known about the hosts' models, as data. Classes are matched by name: no host is imported."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

TIMM = ("timm.*", "anyangle_timm.*")
TORCHVISION = ("torchvision.models.*",)
HUGGING_FACE = ("transformers.modeling_utils.PreTrainedModel",)
DETECTRON2 = ("detectron2.*",)

ANY_LAYOUT = (*TIMM, *DETECTRON2, "torch.nn.*")
"""Where modules come from that run on channels-last tensors. Other code may `view` its maps."""

DETECTION_BACKBONES = ("detectron2.modeling.backbone.backbone.Backbone",)
"""Their batches are padded at the bottom and right, and the heads after them expect the plain model's grid."""

FEATURE_EXTRACTORS = ("timm.models._features*.Feature*Net", "timm.*Features", "transformers.*.BackboneMixin")
"""What `features_only=True` builds, and Hugging Face's backbones. None of them calls `forward_features`."""

SEGMENTERS = ("segmentation_models_pytorch.base.model.SegmentationModel",)
"""They give masks, whatever layers their encoders hold."""

WITHOUT_GRID = ("timm.models.efficientvim.*",)
"""Their features are states with no place on the image, so only their outputs can be merged."""

WITHOUT_FILTERS_TO_TURN = re.compile(
    r"(beit|cait|convit|deepseek_vit|deit|eva|gemma4_vit|mlp_mixer|naflexvit|qwen3_vit|swin_transformer\w*"
    r"|vision_transformer(_relpos|_sam)?)\.\w+|crossvit\.crossvit_[a-z0-9]+_240|\w+\.vit_base_mci_224"
)
"""timm's models, as module.name, whose backbone has no odd kernel of 3×3 or more."""

DROPS_TOKENS = ("timm.*.PatchDropout*",)

FEATURE_HOOK_ATTRIBUTES = ("hooks", "feature_hooks")
"""Where an extractor keeps its hooks, if it collects its maps through hooks."""

GLOBAL_POOLS = ("timm.*.SelectAdaptivePool2d", "timm.*.FastAdaptive*Pool")
"""Beside torch's own adaptive pools to one cell."""

ENSEMBLE_ENDS = {
    # These heads do not pool. Past the first fully connected layer, no layer sees a direction.
    "timm.models.vgg.VGG": "pre_logits.act1",
    "anyangle_timm.*.ZFNet": "pre_logits.act1",
    # This one pools with a function.
    "torchvision.models.shufflenetv2.ShuffleNetV2": "conv5",
}

UNCHECKPOINTED_STEMS = {"timm.models.resnet.ResNet": ("conv1", "bn1", "act1", "maxpool")}
"""The chain of layers that a host leaves out of gradient checkpointing, though it has the largest maps."""

HEAD_NAMES = (
    "head",
    "heads",
    "*_head",
    "*_heads",
    "head_drop",
    "pre_logits",
    "classifier",
    "*_classifier",
    "fc",
    "aux[0-9]",
    "AuxLogits",
    "*fpn*",
    "neck",
    "rpn",
    "proposal_generator",
    "decoder",
    "extra",
)
"""A module inside one of these is no part of the backbone."""

BACKBONE_NAMES_LIKE_HEADS = ("conv_head",)

SAVED_ARCHITECTURE = "anyangle.{}"
"""What timm saves as a converted model's architecture. `anyangle_timm` registers the name before the dot."""

TIMM_OPTIONS = ("fme_*", "frpc_*", "split_dropout")
"""The keyword arguments of `anyangle_timm`, which timm remembers for saving."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_a(module: nn.Module, patterns: Iterable[str]) -> bool:
    """Whether the module's class, or a base of it, has one of these qualified names."""
    return any(matches(f"{base.__module__}.{base.__name__}", patterns) for base in type(module).__mro__)


def has_filters_to_turn(timm_module: str, name: str) -> bool:
    return not WITHOUT_FILTERS_TO_TURN.fullmatch(f"{timm_module.rpartition('.')[2]}.{name}")


def is_channels_last(model: nn.Module) -> bool:
    return getattr(model, "output_fmt", None) == "NHWC"


def prefix_tokens(model: nn.Module) -> int | None:
    """How many tokens of a timm model have no place on the image. None if its tokens are not known."""
    if not is_a(model, TIMM) or is_a(model, WITHOUT_GRID):
        return None
    if is_a(model, FEATURE_EXTRACTORS):
        return 0
    class_tokens = [token.shape[1] for name, token in model.named_parameters(recurse=False) if "cls_token" in name]
    return getattr(model, "num_prefix_tokens", max(class_tokens, default=0))


def takes_any_layout(model: nn.Module) -> bool:
    return all(matches(type(module).__module__, ANY_LAYOUT) for module in model.modules())


def trains_in_any_layout(model: nn.Module) -> bool:
    """oneDNN overruns a buffer in the gradient of a narrow, strided 1×1 convolution, if that is channels-last."""
    return takes_any_layout(model) and not any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels // layer.groups < 16
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )


def is_in_head(name: str) -> bool:
    return any(matches(part, HEAD_NAMES) and part not in BACKBONE_NAMES_LIKE_HEADS for part in name.split("."))
