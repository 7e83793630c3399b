"""A ResNet-18 that is fine-tuned on aerial scenes, for `routing.py`. The folder has a subfolder for each class."""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timm.data import ImageDataset, create_transform
from torch import Tensor, nn

EPOCHS, BATCH, SIDE = 6, 32, 128


def read_scenes(folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Images and labels. Of every ten scenes, four train, two calibrate and four test."""
    data = ImageDataset(str(folder), input_img_mode="RGB", transform=create_transform(SIDE, crop_pct=1.0))
    images, labels = zip(*(data[index] for index in range(len(data))), strict=True)
    places = torch.arange(len(data)) % 10
    splits = {"train": places < 4, "calibrate": (places >= 4) & (places < 6), "test": places >= 6}
    return {name: (torch.stack(images)[rows], torch.tensor(labels)[rows]) for name, rows in splits.items()}


@torch.enable_grad()
def fine_tuned(images: Tensor, labels: Tensor, kept: Path) -> nn.Module:
    """With quarter turns and mirrors. The weights are kept in a file, and read from there the next time."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", pretrained=True, num_classes=int(labels.max()) + 1)
    if kept.exists():
        model.load_state_dict(torch.load(kept, weights_only=True))
        return model.eval()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=EPOCHS * (len(images) // BATCH))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH)[: len(images) // BATCH]:
            views = zip(images[rows], torch.randint(8, (BATCH,)).tolist(), strict=True)
            batch = torch.stack([(image.mT if view > 3 else image).rot90(view, (1, 2)) for image, view in views])
            optimiser.zero_grad()
            F.cross_entropy(model(batch), labels[rows]).backward()
            optimiser.step()
            schedule.step()
    torch.save(model.state_dict(), kept)
    return model.eval()
