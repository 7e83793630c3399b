"""Each formula, written plainly and without the package."""

import torch
import torch.nn.functional as F


def turn(maps, quarters=1):
    return torch.rot90(maps, quarters, (-2, -1))


def turn_45(weight):
    """Move every weight of ring r along that ring by r places, anticlockwise."""
    centre = weight.shape[-1] // 2
    turned = weight.clone()
    for row in range(weight.shape[-1]):
        for column in range(weight.shape[-1]):
            y, x = row - centre, column - centre
            radius = max(abs(y), abs(x))
            for _ in range(radius):
                if y == -radius and x > -radius:
                    x -= 1
                elif x == -radius and y < radius:
                    y += 1
                elif y == radius and x < radius:
                    x += 1
                else:
                    y -= 1
            turned[..., y + centre, x + centre] = weight[..., row, column]
    return turned


def variants(weight, kind):
    if kind == 1:
        turns = [weight]
        for _ in range(7):
            turns.append(turn_45(turns[-1]))
        return turns
    return {0: [weight], 2: [weight, weight.flip(-1)], 3: [weight, weight.flip(-2)]}[kind]


def stacked_responses(images, weight, kinds, **options):
    """(8, batch, filters, rows, columns): each filter's responses, repeated to fill eight places."""
    banks = torch.stack([torch.stack((variants(weight, kind) * 8)[:8]) for kind in range(4)])
    own = banks[torch.as_tensor(kinds).long(), :, torch.arange(len(weight))]
    return torch.stack([F.conv2d(images, own[:, place], **options) for place in range(8)])


def frpc(images, weight, bias, kinds, **options):
    pooled = stacked_responses(images, weight, kinds, **options).max(0).values
    return pooled if bias is None else pooled + bias[:, None, None]


def ensemble(backbone, images, reduce="max", turns=(0, 1, 2, 3), mirrors=(False,)):
    """Equations 1 to 4 of the ensemble paper."""
    maps = []
    for mirror in mirrors:
        for quarters in turns:
            back = turn(backbone(turn(images.flip(-1) if mirror else images, quarters)), -quarters)
            maps.append(back.flip(-1) if mirror else back)
    return torch.stack(maps).amax(0) if reduce == "max" else torch.stack(maps).mean(0)
