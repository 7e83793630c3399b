"""Blocks that merge their convolutions and norms into one plain convolution, which would drop the pooling."""

from typing import Any, NoReturn

from anyangle._grafts import Graft


def _refuse(block: Graft, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"This {type(block).__name__} holds pooled filters, which no plain convolution can replace. "
        "Reparameterise the model first, then apply FRPC and fine-tune."
    )


# timm finds a block's way to fuse by its name, so a block may only get the names that it has.
class RefusesFuse(Graft):
    fuse = _refuse


class RefusesReparameterize(Graft):
    reparameterize = _refuse


class RefusesSwitchToDeploy(Graft):
    switch_to_deploy = _refuse


GUARDS: dict[str, type[Graft]] = {
    "fuse": RefusesFuse,
    "reparameterize": RefusesReparameterize,
    "switch_to_deploy": RefusesSwitchToDeploy,
}
