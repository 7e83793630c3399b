"""Running a model's ensembles on the image alone for a while, as the first phase of training does."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from anyangle._engine.run import Engine
from anyangle._grafts import ENTRIES

# The modules are not marked themselves, since a confirming run must see every view on its copy of them.
_narrowed: list[nn.Module] = []


@contextlib.contextmanager
def one_view(model: nn.Module) -> Iterator[None]:
    """Within it, each `FME` in the model costs one pass and is not invariant. It should hold the backward pass too."""
    own = [module for module in model.modules() if ENTRIES in vars(module)]
    _narrowed.extend(own)
    try:
        yield
    finally:
        for module in own:
            _narrowed.remove(module)


def engine_for(module: nn.Module, engine: Engine) -> Engine:
    return replace(engine, views=engine.views[:1]) if any(module is each for each in _narrowed) else engine
