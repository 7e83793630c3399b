"""The mixins that timm's models need."""

from typing import Any, NoReturn

import torch.nn.functional as F

from anyangle._dropout.layer import SetsRate, split_dropout
from anyangle._grafts import Graft
from anyangle._structure import matches
from anyangle._tensors import Redirect

_OUR_OPTIONS = ("fme_*", "frpc_*", "route_*", "split_dropout")
"""The keyword arguments of `anyangle_timm`, which timm remembers for saving."""


class NamesArchitecture(Graft):
    """timm saves the architecture's name, and rebuilds a plain model unless that leads back to `anyangle_timm`."""

    @staticmethod
    def attach(module: Any, settings: None) -> None:
        module._anyangle_architecture = module.pretrained_cfg["architecture"]
        _name_architecture(module, f"anyangle.{module._anyangle_architecture}")

    @staticmethod
    def detach(module: Any) -> None:
        _name_architecture(module, vars(module).pop("_anyangle_architecture"))
        if remembered := getattr(module, "_model_args", None):
            module._model_args = {key: value for key, value in remembered.items() if not matches(key, _OUR_OPTIONS)}


def _name_architecture(model: Any, name: str) -> None:
    model.pretrained_cfg = model.default_cfg = {**model.pretrained_cfg, "architecture": name}


class SplitsHead(SetsRate):
    """For a model whose `forward_head` calls `F.dropout` at its `drop_rate`."""

    _anyangle_rate_name = "drop_rate"

    def forward_head(self, *args: Any, **kwargs: Any) -> Any:
        host_method = super().forward_head  # type: ignore[misc]
        if not self.training:
            return host_method(*args, **kwargs)
        with Redirect(F.dropout, split_dropout):
            return host_method(*args, **kwargs)


def _refuse_to_fuse(block: Graft, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"This {type(block).__name__} holds pooled filters, which no plain convolution can replace. "
        "Reparameterise the model first, then apply FRPC and fine-tune."
    )


# timm finds a block's way to fuse by its name, so a block may only get the names that it has.
class RefusesFuse(Graft):
    fuse = _refuse_to_fuse


class RefusesReparameterize(Graft):
    reparameterize = _refuse_to_fuse


class RefusesSwitchToDeploy(Graft):
    switch_to_deploy = _refuse_to_fuse


FUSING_GUARDS: dict[str, type[Graft]] = {
    "fuse": RefusesFuse,
    "reparameterize": RefusesReparameterize,
    "switch_to_deploy": RefusesSwitchToDeploy,
}
