"""The count of operations, against counts by hand."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from anyangle import audit
from anyangle._operations import count_operations

TOKENS, WIDTH = 10, 16
ATTENTION = 2 * 2 * TOKENS * TOKENS * WIDTH


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_convolutions_products_and_attention(mode):
    block = nn.TransformerEncoderLayer(WIDTH, 2, 3 * WIDTH, batch_first=True).eval()
    conv, heads = nn.Conv2d(4, 6, 3, groups=2), torch.randn(1, 2, TOKENS, WIDTH // 2)
    with mode():
        assert count_operations(conv, torch.randn(2, 4, 7, 9)) == 2 * (2 * 6 * 5 * 7) * (2 * 3 * 3)
        assert count_operations(F.scaled_dot_product_attention, heads, heads, heads) == ATTENTION
        assert count_operations(block, torch.randn(1, TOKENS, WIDTH)) == ATTENTION + 2 * TOKENS * (4 + 6) * WIDTH**2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_base_patch16_siglip_224", {"depth": 1, "embed_dim": 48, "num_classes": 5}),
        ("cait_xxs24_224", {"depth": 1}),
        ("pit_ti_224", {"depth": (1, 1, 1)}),
    ],
)
def test_an_audit_counts_attention_whether_or_not_it_is_fused(name, options):
    model, images = timm.create_model(name, img_size=64, **options), torch.randn(2, 3, 64, 64)
    fused = audit(model, [images], angles=4).cost.flops
    for module in model.modules():
        module.fused_attn = False
    assert fused == audit(model, [images], angles=4).cost.flops > 0
