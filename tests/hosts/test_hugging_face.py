"""Hugging Face's models: exact, alone or inside a user's module, and through its Trainer and its folders."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import anyangle
from anyangle import FME, FRPC, Route, audit, convert_model, describe
from reference import turn
from support import turn_error, unchanged
from zoo.case import as_if_trained

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
TINY = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
CONFIGS = {
    "vit": lambda: hf.ViTConfig(**TINY, intermediate_size=24),
    "dinov2": lambda: hf.Dinov2Config(**TINY, mlp_ratio=1),
    "swin": lambda: hf.SwinConfig(embed_dim=12, depths=[2, 1], num_heads=[2, 2], image_size=32, window_size=4),
    "segformer": lambda: hf.SegformerConfig(
        hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8, num_labels=3
    ),
    "resnet": lambda: hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
}
RECIPES = pytest.mark.parametrize("recipe", [FME(), Route(by="confidence")], ids=["fme", "route"])


def built(kind, name):
    return as_if_trained(kind.from_config(CONFIGS[name]()))


def images_for(name):
    return torch.randn(2, 3, *{"vit": (32, 32)}.get(name, (32, 64)))


@RECIPES
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_classifiers(name, recipe):
    plain, images = built(hf.AutoModelForImageClassification, name), images_for(name)
    model = convert_model(copy.deepcopy(plain), recipe)
    assert turn_error(lambda x: model(pixel_values=x).logits, images) < 1e-4 < turn_error(lambda x: plain(x)[0], images)
    assert "Invariant:" in describe(model)
    labels = torch.tensor([0, 1])
    if recipe == FME():
        loss, logits = model(images, labels=labels, return_dict=False)
        assert_close(loss, nn.functional.cross_entropy(logits, labels))
    else:
        with pytest.raises(ValueError, match="'loss' changes with the images"):
            model(images, labels=labels)


@pytest.mark.parametrize(("name", "prefix", "stride"), [("vit", 1, 8), ("dinov2", 1, 8), ("swin", 0, 8)])
@torch.no_grad()
def test_tokens_are_the_max_of_the_reversed_views(name, prefix, stride):
    def as_maps(model, images):
        tokens = model(images).last_hidden_state
        return tokens[:, :prefix], tokens[:, prefix:].mT.unflatten(2, (images.shape[2] // stride, -1))

    plain, images = built(hf.AutoModel, name), images_for(name)
    views = [as_maps(plain, turn(images, quarters)) for quarters in range(4)]
    expected = [
        torch.stack(each).amax(0) for each in zip(*[(a, turn(b, -k)) for k, (a, b) in enumerate(views)], strict=True)
    ]
    assert_close(as_maps(convert_model(plain, FME()), images), expected, **CLOSE)


@pytest.mark.parametrize("name", ["vit", "dinov2", "swin", "segformer"])
@torch.no_grad()
def test_inside_a_users_module(name):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = hf.AutoModel.from_config(CONFIGS[name]())
            self.head = nn.Linear(8 if name == "segformer" else 24, 4)

        def forward(self, images):
            features = self.backbone(pixel_values=images).last_hidden_state
            return self.head(features.mean((2, 3) if features.ndim == 4 else 1))

    model = as_if_trained(convert_model(Probe(), FME()))
    assert turn_error(model, images_for(name)) < 1e-4
    assert "any method that calls 'backbone'" in describe(model)


@torch.no_grad()
def test_segformers_loss_belongs_to_the_mean_of_its_masks():
    plain, images = built(hf.AutoModelForSemanticSegmentation, "segformer"), torch.randn(2, 3, 64, 96)
    expected = torch.stack([turn(plain(turn(images, k)).logits, -k) for k in range(4)]).mean(0)
    model, labels = convert_model(plain, FME()), torch.randint(3, (2, 64, 96))
    assert_close(model(images).logits, expected, **CLOSE)
    larger = nn.functional.interpolate(expected, (64, 96), mode="bilinear")
    assert_close(model(images, labels=labels).loss, nn.functional.cross_entropy(larger, labels), **CLOSE)


@RECIPES
@torch.no_grad()
def test_a_depth_model(recipe):
    backbone = hf.Dinov2Config(
        **TINY | {"patch_size": 14, "num_hidden_layers": 4}, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    config = hf.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=24, neck_hidden_sizes=[8] * 4, fusion_hidden_size=8
    )
    plain, images = as_if_trained(hf.DepthAnythingForDepthEstimation(config)), torch.randn(1, 3, 56, 84)
    model = convert_model(copy.deepcopy(plain), recipe)
    depth = model(images).predicted_depth
    assert depth.std() > 0
    assert_close(model(turn(images)).predicted_depth, turn(depth), **CLOSE)
    if recipe == FME():
        views = [turn(plain(turn(images, k)).predicted_depth, -k) for k in range(4)]
        assert_close(depth, torch.stack(views).mean(0), **CLOSE)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_trainer_trains_resumes_and_its_folder_comes_back_converted(name, tmp_path):
    def trainer(steps):
        options = {"max_steps": steps, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **options)
        model = convert_model(built(hf.AutoModelForImageClassification, name))
        return hf.Trainer(model, arguments, train_dataset=rows)

    rows = [{"pixel_values": torch.randn(3, 32, 32), "label": row % 2, "file": "a.png"} for row in range(4)]
    first, images = trainer(2), torch.randn(2, 3, 32, 32)
    before = first.model(images).logits
    first.train()
    assert not torch.allclose(first.model.eval()(images).logits, before, atol=1e-3)
    resumed = trainer(2)
    resumed.train(resume_from_checkpoint=True)
    for model in (resumed.model, anyangle.from_pretrained(tmp_path / "checkpoint-2")):
        assert_close(model.eval()(images).logits, first.model(images).logits)
    with pytest.raises(ValueError, match=r"anyangle\.from_pretrained"):
        hf.AutoModelForImageClassification.from_pretrained(tmp_path / "checkpoint-2")


def test_a_reverted_model_saves_a_plain_folder(tmp_path):
    convert_model(built(hf.AutoModel, "vit"), FME()).save_pretrained(tmp_path)
    model = anyangle.revert_model(anyangle.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path)
    assert_close(hf.AutoModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_audit_takes_a_collators_batches():
    model = convert_model(built(hf.AutoModelForImageClassification, "vit"), FME())
    found = audit(model, [{"pixel_values": images_for("vit"), "labels": torch.tensor([0, 1])}], angles=4)
    assert found.is_invariant
    assert found.accuracy is not None


@RECIPES
def test_a_detector_refuses_and_frpc_keeps_to_its_backbone(recipe):
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, layer_type="basic", out_indices=[1, 2, 3, 4]
    )
    small = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **small))
    with unchanged(model), pytest.raises(ValueError, match=r"whole detector.*convert_model\(model\.model\.backbone"):
        convert_model(model, recipe)
    pooled = [key for key in convert_model(model, FRPC()).state_dict() if key.endswith("anyangle_kinds")]
    assert len(pooled) == 3
    assert all(key.startswith("model.backbone.") for key in pooled)


def test_a_folder_with_a_converted_part_opens(tmp_path):
    model, images = built(hf.AutoModelForImageClassification, "vit"), images_for("vit")
    convert_model(model.vit, FME())
    model.save_pretrained(tmp_path)
    assert_close(anyangle.from_pretrained(tmp_path)(images).logits, model(images).logits)
