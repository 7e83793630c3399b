"""Models from segmentation_models_pytorch, torchvision's segmentation and Hugging Face."""

import copy

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
import transformers
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torchvision.models.feature_extraction import create_feature_extractor

import reference
from anyangle import FME, FRPC, Route, convert_model, describe, from_pretrained
from anyangle.extend import takes_any_layout
from reference import turn
from support import lively

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def turned(outputs):
    return tree_map(lambda output: turn(output) if output.ndim == 4 else output, outputs)


@pytest.mark.parametrize("suffix", ["_fme", "_frpc"])
def test_a_unet_takes_a_converted_encoder_by_name(suffix):
    model, images = lively(smp.Unet(f"tu-resnet18{suffix}", encoder_weights=None, classes=2)), torch.randn(2, 3, 64, 96)
    assert suffix[1:].upper() in describe(model)
    if suffix == "_fme":
        assert_close(model.encoder(turn(images)), turned(model.encoder(images)), **CLOSE)
    masks = model.train()(images)
    assert masks.shape == (2, 2, 64, 96)
    masks.square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.encoder.parameters())
    fresh = smp.Unet(f"tu-resnet18{suffix}", encoder_weights=None, classes=2)
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh.eval()(images), model.eval()(images))


def tv(name, **options):
    return torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **options)


SEGMENTERS = {
    "unet": lambda: smp.Unet("resnet18", encoder_weights=None, decoder_attention_type="scse"),
    "unet with labels": lambda: smp.Unet("resnet18", encoder_weights=None, aux_params={"classes": 3}),
    "unet on convnext": lambda: smp.Unet("tu-test_convnext", encoder_weights=None),
    "deeplab": lambda: smp.DeepLabV3Plus("resnet18", encoder_weights=None),
    "segformer": lambda: smp.Segformer("mit_b0", encoder_weights=None),
    "lraspp": lambda: tv("lraspp_mobilenet_v3_large"),
    "deeplab with aux": lambda: tv("deeplabv3_mobilenet_v3_large", aux_loss=True),
}


@pytest.mark.parametrize("name", SEGMENTERS)
@torch.no_grad()
def test_masks_of_a_whole_segmenter_turn_with_the_image(name):
    plain, images = lively(SEGMENTERS[name]()).double(), torch.randn(1, 3, 64, 96).double()
    model = convert_model(copy.deepcopy(plain), FME())
    assert_close(model(turn(images)), turned(model(images)))

    def masks(outputs):
        return outputs["out"] if isinstance(outputs, dict) else outputs[0] if isinstance(outputs, tuple) else outputs

    assert_close(masks(model(images)), reference.ensemble(lambda view: masks(plain(view)), images, "mean"))


SMALL = {"hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
BACKBONES = {
    "resnet": lambda: transformers.ResNetConfig(**SMALL, out_indices=[2, 4]),
    "convnext": lambda: transformers.ConvNextConfig(**SMALL, out_indices=[2, 4]),
    "swin": lambda: transformers.SwinConfig(embed_dim=24, depths=[1, 1], num_heads=[3, 3], out_indices=[1, 2]),
    "dinov2": lambda: transformers.Dinov2Config(hidden_size=24, num_hidden_layers=2, num_attention_heads=2),
}


@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_a_hugging_face_backbones_maps_turn_with_the_image(name):
    model = convert_model(transformers.AutoBackbone.from_config(BACKBONES[name]()).eval(), FME())
    images = torch.randn(2, 3, 56, 84)
    assert_close(model(pixel_values=turn(images)).feature_maps, turned(model(images).feature_maps), **CLOSE)


@pytest.mark.parametrize("name", ["resnet", "convnext"])
@torch.no_grad()
def test_hugging_face_models_and_classifiers(name):
    images, labels = torch.randn(2, 3, 64, 96), torch.tensor([0, 1])
    model = convert_model(transformers.AutoModel.from_config(BACKBONES[name]()).eval(), FME())
    assert_close(dict(model(turn(images))), turned(dict(model(images))), **CLOSE)
    classifier = transformers.AutoModelForImageClassification.from_config(BACKBONES[name]()).eval()
    convert_model(classifier, FME(), FRPC())
    assert_close(dict(classifier(turn(images), labels=labels)), dict(classifier(images, labels=labels)), **CLOSE)


def test_an_smp_folder_comes_back_converted_and_never_plain(tmp_path):
    model = convert_model(lively(smp.Unet("tu-test_resnet", encoder_weights=None, classes=2)), FME(), FRPC())
    model.save_pretrained(tmp_path)
    images = torch.randn(1, 3, 32, 64)
    assert_close(from_pretrained(tmp_path)(images), model(images))
    with pytest.raises(KeyError, match=r"anyangle\.from_pretrained"):
        smp.from_pretrained(str(tmp_path))


@torch.no_grad()
def test_an_smp_model_inside_a_users_module_takes_the_mean():
    plain = torch.nn.Sequential(
        lively(smp.Unet("tu-test_convnext", encoder_weights=None, classes=3)), torch.nn.Softmax(1)
    )
    images = torch.randn(1, 3, 32, 64)
    expected = reference.ensemble(plain[0], images, "mean").softmax(1)
    assert_close(convert_model(plain, FME())(images), expected)


@pytest.mark.parametrize("recipe", [FME(), Route()])
def test_a_whole_detector_is_refused_and_its_backbone_is_not(recipe):
    model = tv("fasterrcnn_mobilenet_v3_large_320_fpn").eval()
    for holder in (model, torch.nn.Sequential(model)):
        with pytest.raises(ValueError, match=r"whole detector.*convert_model\(model\.backbone, FME\(\)\)"):
            convert_model(holder, recipe)
    convert_model(model.backbone, FME())
    assert "max" in describe(model)
    assert "boxes" in model([torch.rand(3, 40, 60)])[0]


def test_torch_fx_is_refused_with_what_works():
    with pytest.raises(TypeError, match="features_only=True"):
        create_feature_extractor(timm.create_model("test_resnet_fme"), ["layer2"])
    extractor, images = (
        create_feature_extractor(lively(timm.create_model("test_resnet")), ["layer2"]),
        torch.randn(1, 3, 40, 56),
    )
    with pytest.raises(TypeError, match=r"nn\.Sequential"):
        convert_model(extractor, FME())
    model = copy.deepcopy(convert_model(torch.nn.Sequential(extractor), FME())).train().eval()
    assert_close(model(turn(images)), turned(model(images)))


@pytest.mark.parametrize(
    "decoder", ["Unet", "UnetPlusPlus", "FPN", "Linknet", "PSPNet", "DeepLabV3Plus", "UPerNet", "Segformer"]
)
def test_the_decoders_that_run_channels_last_give_the_same_there(decoder):
    model, images = smp.create_model(decoder, "tu-test_resnet", None).eval(), torch.randn(2, 3, 64, 96)
    assert takes_any_layout(model)
    torch.testing.assert_close(
        model(images.contiguous(memory_format=torch.channels_last)), model(images), atol=1e-4, rtol=0
    )
