"""A pretrained network that reads the router's small views, in place of a copy of the host."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from anyangle._hosts.timm import named_network


class Borrowed(nn.Module):
    """The host's images may be scaled in any way, so it brings them to zero mean and unit spread."""

    mean: Tensor
    spread: Tensor

    def __init__(self, name: str, channels: int, is_pretrained: bool) -> None:
        super().__init__()
        self.network = named_network(name, channels, is_pretrained)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))
        self.eval().requires_grad_(False)

    @staticmethod
    def fitted_to(name: str, batches: Sequence[Tensor]) -> "Borrowed":
        network = Borrowed(name, batches[0].shape[1], is_pretrained=True).to(batches[0].device)
        means = torch.cat([images.float().mean((2, 3)) for images in batches]).mean(0)
        squares = torch.cat([images.float().square().mean((2, 3)) for images in batches]).mean(0)
        network.mean, network.spread = means, (squares - means**2).clamp(min=1e-12).sqrt()
        return network

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean[:, None, None]) / self.spread[:, None, None])
