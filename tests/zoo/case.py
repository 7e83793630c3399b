"""What the zoo says about a model, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

# Between them, these give maps of both parities at strides 1, 2 and 4.
ANY_SIZE = ((16, 24), (19, 22))
MULTIPLES_OF_FOUR = ((16, 24), (20, 28))
ONE_SIZE = ((16, 16),)

SCORES, MAP = "b c", "b c h w"
LAST_TWO = (-2, -1)


def pictures(batch, size, channels=(3,)):
    """Noise under a light that falls from above, and a little from a side, so that no two views look alike."""
    down, across = torch.linspace(1, -1, size[0])[:, None], torch.linspace(1, -1, size[1])
    tints = torch.randn(2, batch, *channels, 1, 1) / 2
    return torch.randn(batch, *channels, *size) + (1.5 + tints[0]) * down + tints[1] * across


def masks(batch, size, channels=(1,)):
    return torch.rand(batch, *channels, *size) > 0.4


def images_of(*channels):
    """The inputs of a model that takes one tensor, with these axes between its batch and its height."""
    return lambda batch, size: {0: pictures(batch, size, channels)}


@dataclass(frozen=True)
class Case:
    """A model and the truth about it.

    An argument or an output is named by its key, field or index. Nested names are joined by dots, as in
    `"levels.0"`, and `""` is a lone tensor.

    Args:
        build: Makes the model, as it is before any training.
        outputs: The layout of each tensor that the model returns. One layout alone stands for all of them.
        inputs: Makes the arguments for a batch size and a (height, width). Integer keys are positions.
        turns: The arguments that turn with the image, and their axes of height and width.
        sizes: Sizes that the model takes. Any other value than `ANY_SIZE` says that it is choosy.
        cut: The modules where a plain reference may merge maps by their max: at the input of a global pool, and
            at the output of any other.
        other_cut: A second such place, where two are right.
        directions: The keywords of each `Directions` that a user must declare.
        help: The `layouts` without which the model must be refused.
        patch: The side in pixels of a token's patch.
        training_outputs: The layouts in training mode, for a model that returns more there.
        suits_router: False where small float views make no sense, whatever the model's layers.
    """

    build: Callable[[], nn.Module]
    outputs: str | Mapping[str | int, str] = SCORES
    inputs: Callable[[int, tuple[int, int]], dict] = images_of(3)  # noqa: RUF009
    turns: Mapping[str | int, tuple[int, int]] = field(default_factory=lambda: {0: LAST_TWO})
    sizes: tuple[tuple[int, int], ...] = ANY_SIZE
    cut: str | tuple[str, ...] = ()
    other_cut: str | tuple[str, ...] = ()
    directions: tuple[dict, ...] = ()
    help: Mapping[str | int, str] = field(default_factory=dict)
    patch: int | None = None
    training_outputs: str | Mapping[str | int, str] | None = None
    suits_router: bool = True

    @property
    def cuts(self):
        return [(cut,) if isinstance(cut, str) else cut for cut in (self.cut, self.other_cut) if cut]

    @property
    def name(self):
        return self.build.__name__

    def fresh(self):
        torch.manual_seed(0)
        return self.build()

    def arguments(self, batch, size, seed=1):
        torch.manual_seed(seed)
        return self.inputs(batch, size)


@torch.no_grad()
def as_if_trained(model):
    """Put the model in eval mode with other weights: none is zero, and each layer passes its input's variety on."""
    generator = torch.Generator().manual_seed(2)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(noise * (1.5 / parameter[0].numel()) ** 0.5)
        elif name.endswith("bias"):
            parameter.copy_(noise / 10)
        else:
            parameter.copy_(1 + noise.sigmoid() / 2)
    for name, buffer in sorted(model.named_buffers()):
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(torch.rand(buffer.shape, generator=generator) / 4)
    return model.eval()
