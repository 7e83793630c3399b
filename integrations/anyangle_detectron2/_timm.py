"""A timm feature extractor as a Detectron2 backbone, under timm's own module names."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from anyangle import FME, convert_model, recorded_recipes
from anyangle.extend import Graft, GridTracer, check_choice, graft, host_class, resample, size_of, spanning

_NORMS = ("FrozenBN", "BN", "SyncBN")
_STAGES = {2: "stem", **{2**number: f"res{number}" for number in range(2, 9)}}
"""By stride."""


def timm_backbone(
    name: str,
    *,
    pixel_mean: Sequence[float],
    pixel_std: Sequence[float],
    input_format: str,
    out_features: Sequence[str] = ("res2", "res3", "res4", "res5"),
    pretrained: bool = True,
    norm: str = "FrozenBN",
    freeze_at: int = 0,
    **kwargs: Any,
) -> Backbone:
    """Any timm model with feature maps, as a Detectron2 backbone.

    Args:
        pixel_mean: The detector's own, as are `pixel_std` and `input_format`. The backbone converts from them to
            the normalisation and channel order that timm's weights were trained with.
        out_features: Levels, named by stride as in Detectron2's ResNet: `"stem"` is 2, `"res2"` is 4, and so on.
        norm: What becomes of BatchNorm layers: `"FrozenBN"`, `"BN"` or `"SyncBN"`.
        freeze_at: 1 freezes the stem, 2 everything up to `"res2"`, and so on.
        kwargs: For `timm.create_model`.
    """
    import timm  # Detectron2's own backbones work without it.
    from timm.layers import convert_sync_batchnorm

    import anyangle_timm  # noqa: F401

    check_choice("norm", norm, _NORMS)
    options = {"features_only": True, "in_chans": len(pixel_mean), **kwargs}
    try:
        with torch.device("meta"):
            levels = _levels(timm.create_model(name, **options))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"timm cannot build {name!r} with feature maps: {error}") from error
    if not out_features:
        raise ValueError(f"No feature level is asked of {name!r}.")
    for level in out_features:
        check_choice(f"feature level of {name!r}:", level, list(levels))
    deepest = max(levels[level][1].stride for level in out_features)
    frozen = [level for level, (_, shape) in levels.items() if shape.stride <= min(2**freeze_at, deepest)][-1:]
    collected = [level for level in levels if level in (*out_features, *frozen)]
    model: Any = timm.create_model(
        name, pretrained=pretrained, out_indices=[levels[level][0] for level in collected], **options
    )
    if norm == "SyncBN":
        model = convert_sync_batchnorm(model)

    model.eval()
    if freeze_at > 0:
        _freeze(model, len(pixel_mean), collected.index(frozen[0]) if frozen else None)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            is_trained = all(parameter.requires_grad for parameter in layer.parameters())
            if norm == "FrozenBN" or not is_trained:
                graft(layer, FrozenNorm, None)
    shapes = {level: levels[level][1] for level in collected}
    normalisation = _renormalisation(model.pretrained_cfg, pixel_mean, pixel_std, input_format)
    graft(model, TimmBackbone, (shapes, list(out_features), normalisation))
    _fit_to_grid(model, len(pixel_mean), deepest)
    # A name such as resnet18_fme comes with an ensemble that knows nothing of Detectron2's grid yet.
    if ensembles := [recipe for recipe in recorded_recipes(model.state_dict()) if isinstance(recipe, FME)]:
        convert_model(model, *ensembles)
    return model.train()


def _levels(extractor: Any) -> dict[str, tuple[int, ShapeSpec]]:
    """The index and shape of the last map of each stride."""
    return {
        _STAGES[info["reduction"]]: (index, ShapeSpec(channels=info["num_chs"], stride=info["reduction"]))
        for index, info in enumerate(extractor.feature_info.info)
        if info["reduction"] in _STAGES
    }


def _freeze(model: Any, channels: int, output: int | None) -> None:
    """Freeze the stem, and whatever one of the outputs depends on."""
    stem = model
    while len(children := [child for child in stem.children() if list(child.parameters())]) == 1:
        stem = children[0]
    parameters = list(model.parameters())
    if output is not None:
        with torch.enable_grad():
            maps = model(torch.zeros(1, channels, *model.pretrained_cfg["input_size"][1:]))[output]
            gradients = torch.autograd.grad(maps.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)
    children[0].requires_grad_(False)


def _fit_to_grid(model: Any, channels: int, stride: int) -> None:
    """Tell from the sizes of its maps how the network's cells lie."""

    def spare_cells(size: int) -> set[int]:
        try:
            with torch.no_grad():
                maps = TimmBackbone.forward(model, torch.zeros(1, channels, size, size))
        except (AssertionError, RuntimeError):  # Networks of patches may refuse a size.
            return {0}
        return {maps[level].shape[2] - size // shape.stride for level, shape in model.output_shape().items()}

    has_odd_kernels = spare_cells(4 * stride + 1) == {1}
    model._size_divisibility = 0 if has_odd_kernels else stride
    model._loses_border = not has_odd_kernels and spare_cells(8 * stride) != {0}


def _renormalisation(
    pretrained_cfg: dict[str, Any], pixel_mean: Sequence[float], pixel_std: Sequence[float], input_format: str
) -> tuple[bool, Tensor, Tensor]:
    """Whether to reverse the channels, and then a scale and an offset for each."""
    check_choice("input format", input_format, ("BGR", "RGB", "L"))
    mean, std = torch.tensor(list(pixel_mean)), torch.tensor(list(pixel_std))
    is_reversed = input_format == "BGR" and len(mean) == 3
    if is_reversed:
        mean, std = mean.flip(0), std.flip(0)
    own_mean, own_std = (255 * torch.tensor(pretrained_cfg[key]) for key in ("mean", "std"))
    if len(mean) == 1:
        own_mean, own_std = own_mean.mean(), own_std.mean()
    elif len(mean) != len(own_mean):  # The weights never saw such bands, so the detector's normalisation stands.
        own_mean, own_std = mean, std
    return is_reversed, (std / own_std).view(-1, 1, 1), ((mean - own_mean) / own_std).view(-1, 1, 1)


class FrozenNorm(Graft):
    """Detectron2's FrozenBatchNorm2d would drop the activation that timm's norms hold, and any hook on them."""

    @staticmethod
    def attach(module: Any, settings: None) -> None:
        module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Any:
        return super().train(False)


class TimmBackbone(Graft, Backbone):  # type: ignore[misc]
    _shapes: dict[str, ShapeSpec]
    """Of every map that the extractor collects, which may be more than `_out_features`."""
    _out_features: list[str]
    _size_divisibility: int
    _loses_border = False
    """Whether its convolutions do not pad, as Inception's. Detectron2 needs cells that tile the image."""
    _input_scale: Tensor
    _input_offset: Tensor

    @staticmethod
    def attach(module: Any, settings: Any) -> None:
        module._shapes, module._out_features, (module._reverses_channels, scale, offset) = settings
        module.register_buffer("_input_scale", scale, persistent=False)
        module.register_buffer("_input_offset", offset, persistent=False)
        module._is_channels_last = getattr(module, "output_fmt", None) == "NHWC"
        module.output_fmt = "NCHW"

    @property
    def size_divisibility(self) -> int:
        return self._size_divisibility

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {level: self._shapes[level] for level in self._out_features}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        images = (x.flip(1) if self._reverses_channels else x) * self._input_scale + self._input_offset
        size = size_of(images)
        with (tracer := GridTracer(size)) if self._loses_border else contextlib.nullcontext():
            collected = dict(zip(self._shapes, host_class(self).forward(self, images), strict=True))
        features = {}
        for level, shape in self.output_shape().items():
            maps = collected[level].permute(0, 3, 1, 2).contiguous() if self._is_channels_last else collected[level]
            if self._loses_border:
                tiles = spanning((size[0] // shape.stride, size[1] // shape.stride), size)
                maps = resample(maps, tracer.grid_of(size_of(maps)), tiles)
            features[level] = maps
        return features
