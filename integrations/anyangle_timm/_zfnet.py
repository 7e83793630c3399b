"""The Zeiler-Fergus network, as Table 1 of the paper on flip-rotate-pooling gives it."""

from collections import OrderedDict
from typing import Any

import torch
from timm.layers import ClassifierHead
from timm.models import PretrainedCfg, build_model_with_cfg, checkpoint_seq
from timm.models._features import feature_take_indices
from torch import Tensor, nn

ZFNET_CFG = PretrainedCfg(
    first_conv="features.0.conv", classifier="head.fc", pool_size=(6, 6), min_input_size=(3, 63, 63)
)

_HEAD_CELLS = 6
_STAGE_ENDS = (0, 3, 4)


class ZFNet(nn.Module):
    """Five convolutions and three fully connected layers. At 224×224 the last three convolutions see 13×13.

    Args:
        drop_rate: After each of the two hidden layers.
        prelu: PReLU with a slope for each channel, instead of ReLU.
        width: Multiplies the width of every hidden layer.
        weight_init: `"he"`, or `"paper"` for the paper's weights of deviation 0.01 and biases of 1.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.5,
        prelu: bool = False,
        width: float = 1.0,
        weight_init: str = "he",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if weight_init not in ("he", "paper"):
            raise ValueError(f"Unknown weight_init {weight_init!r}. The choices are: 'he', 'paper'.")
        if width * 64 < 1:
            raise ValueError(f"width={width} leaves the first layer without a channel. The least is 1/64.")
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        first, second, wide, last, hidden = (round(width * channels) for channels in (64, 256, 384, 256, 4096))

        def activation(channels: int) -> nn.Module:
            return nn.PReLU(channels, **placement) if prelu else nn.ReLU(inplace=True)

        def block(
            inputs: int, outputs: int, size: int, stride: int, padding: int, pool: int | None = None
        ) -> nn.Module:
            """`pool` is the padding of a max pool, if there is one."""
            layers = OrderedDict(
                conv=nn.Conv2d(inputs, outputs, size, stride, padding, **placement), act=activation(outputs)
            )
            if pool is not None:
                layers["pool"] = nn.MaxPool2d(3, 2, pool)
            return nn.Sequential(layers)

        self.num_classes, self.in_chans = num_classes, in_chans
        self.num_features, self.head_hidden_size = last, hidden
        self.grad_checkpointing = False
        self.features = nn.Sequential(
            block(in_chans, first, 7, 2, 1, pool=1),
            block(first, second, 5, 2, 0, pool=1),
            block(second, wide, 3, 1, 1),
            block(wide, wide, 3, 1, 1),
            block(wide, last, 3, 1, 1, pool=0),
        )
        self.feature_info = [
            {"module": f"features.{index}", "num_chs": channels, "reduction": reduction}
            for index, channels, reduction in zip(_STAGE_ENDS, (first, wide, last), (4, 16, 32), strict=True)
        ]
        self.pre_logits = nn.Sequential(
            OrderedDict(
                pool=nn.AdaptiveAvgPool2d(_HEAD_CELLS),
                flatten=nn.Flatten(),
                fc1=nn.Linear(last * _HEAD_CELLS**2, hidden, **placement),
                act1=activation(hidden),
                drop=nn.Dropout(drop_rate),
                fc2=nn.Linear(hidden, hidden, **placement),
                act2=activation(hidden),
                # timm's head takes a map.
                unflatten=nn.Unflatten(1, (hidden, 1, 1)),
            )
        )
        self.head = ClassifierHead(hidden, num_classes, global_pool, drop_rate, **placement)

        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                if weight_init == "paper" or layer is self.head.fc:
                    nn.init.normal_(layer.weight, std=0.01)
                else:
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.constant_(layer.bias, 1.0 if weight_init == "paper" else 0.0)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"stem": r"^features\.0", "blocks": r"^features\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """timm's interface. `norm` has no effect, since the network has no final norm."""
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', not {output_fmt!r}.")
        taken, last = feature_take_indices(len(_STAGE_ENDS), indices)
        intermediates = []
        for index, block in enumerate(self.features[: _STAGE_ENDS[last] + 1] if stop_early else self.features):
            x = checkpoint_seq([block], x) if self.grad_checkpointing else block(x)
            if index in _STAGE_ENDS and _STAGE_ENDS.index(index) in taken:
                intermediates.append(x)
        return intermediates if intermediates_only else (x, intermediates)

    def forward_features(self, x: Tensor) -> Tensor:
        return checkpoint_seq(self.features, x) if self.grad_checkpointing else self.features(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(self.pre_logits(x), pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def build_zfnet(variant: str, pretrained: bool = False, **kwargs: Any) -> nn.Module:
    feature_cfg = {"flatten_sequential": True, "out_indices": tuple(range(len(_STAGE_ENDS)))}
    kwargs.setdefault("prelu", variant == "zfnet_p")
    return build_model_with_cfg(ZFNet, variant, pretrained, feature_cfg=feature_cfg, **kwargs)
