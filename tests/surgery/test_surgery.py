"""What holds for every recipe: names, reverting, bad input, copies and compilers."""

import copy
import dataclasses
import doctest
import json
import pickle
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
import yaml
from torch import nn
from torch.testing import assert_close

from anyangle import FME, FRPC, RPC, Recipe, Route, SDropout, convert_model, describe, revert_model
from support import gradients, lively, small_resnet, small_sequential, snapshot, train_steps, unchanged

MIXES = {
    "fme": [FME()],
    "through": [FME(through="layer3", views="d4", reduce="mean")],
    "layers": [FME(layers=["layer3", "layer4.1"])],
    "aligned": [FME(views="c8+scale:0.5", align="centre"), RPC()],
    "frpc": [FRPC()],
    "dropout": [SDropout(p=0.3)],
    "whole": [FME(whole=True, reduce="median")],
    "all": [FME(), RPC(layers=["layer4.*"], select="random"), SDropout(p=0.3)],
}


@pytest.fixture(params=MIXES)
def recipes(request):
    return MIXES[request.param]


def test_names_classes_and_parameters_stay(recipes):
    model = small_resnet()
    modules, classes = dict(model.named_modules()), [type(module) for module in model.modules()]
    parameters, state = list(model.parameters()), model.state_dict()
    assert convert_model(model, *recipes) is model
    assert dict(model.named_modules()) == modules
    assert all(map(isinstance, model.modules(), classes))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    added = {key: value for key, value in model.state_dict().items() if key not in state}
    assert state.keys() | added.keys() == model.state_dict().keys() == model.train().state_dict().keys()
    assert all(value.dtype == torch.uint8 and value.numel() <= 16384 for value in added.values())


def test_revert_leaves_no_trace(recipes):
    model, images = small_resnet(), torch.randn(2, 3, 40, 33)
    expected = model(images)
    with unchanged(model):
        convert_model(model, *recipes)(images)
        assert revert_model(model) is model
    assert torch.equal(model(images), expected)
    assert describe(revert_model(model)) == "ResNet: not converted."


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_whole_and_independent(recipes, duplicate):
    model, images = convert_model(small_resnet(), *recipes), torch.randn(2, 3, 40, 33)
    expected, twin = model(images), duplicate(model)
    assert snapshot(twin) == snapshot(model)
    revert_model(train_steps(model))
    assert torch.equal(twin(images), expected)


def test_a_pickle_opens_in_a_new_process(tmp_path):
    model, images = convert_model(small_sequential(), FME(), FRPC(), SDropout()), torch.randn(1, 3, 9, 9)
    (tmp_path / "model").write_bytes(pickle.dumps((model, images, model(images).detach())))
    code = "import pickle, torch; m, x, y = pickle.load(open('model', 'rb')); torch.testing.assert_close(m(x), y)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_bfloat16(recipes):
    model, images = convert_model(small_resnet(), *recipes), torch.randn(4, 3, 64, 64)
    expected = model(images)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(images)
        loss = model.train()(images).logsumexp(1).mean()
    loss.backward()
    assert logits.dtype == torch.bfloat16
    assert (logits - expected).norm() < 0.1 * expected.norm()
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())
    assert model.bfloat16()(images.bfloat16()).dtype == torch.bfloat16


def test_meta_device(recipes):
    with torch.device("meta"):
        model = convert_model(small_resnet(), *recipes)
        assert model(torch.empty(2, 3, 40, 33)).shape == model.train()(torch.empty(2, 3, 64, 64)).shape == (2, 5)
    model.to_empty(device="cpu")
    convert_model(small_resnet(), *recipes).load_state_dict(model.state_dict())


def test_channels_last(recipes):
    model, images = convert_model(small_resnet(), *recipes), torch.randn(2, 3, 40, 33)
    expected = model(images)
    layout = {"memory_format": torch.channels_last}
    assert_close(model.to(**layout)(images.to(**layout)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", [FME(), FME(through="layer3"), Route(by="confidence")])
@pytest.mark.parametrize(("width", "is_safe"), [(8, False), (15, False), (16, True)])
def test_narrow_shortcuts_never_train_channels_last(recipe, width, is_safe):
    # There, oneDNN writes past a buffer: the process crashes, or the gradient is wrong.
    model, layouts = convert_model(timm.create_model("resnet18", channels=(width, 16, 24, 32)), recipe), []
    shortcut = model.layer2[0].downsample[0]
    shortcut.register_forward_pre_hook(lambda _, inputs: layouts.append(not inputs[0].is_contiguous()))
    for has_gradients in (True, False):
        with torch.set_grad_enabled(has_gradients):
            model(torch.randn(4, 3, 40, 40))
    assert layouts == [is_safe, True]


@pytest.mark.parametrize("mix", MIXES)
def test_compile(mix):
    torch.compiler.reset()
    model, images = convert_model(small_resnet(), *MIXES[mix]), torch.randn(3, 3, 40, 33)
    twin = copy.deepcopy(model)
    is_whole = torch.__version__ >= "2.14" or mix not in ("through", "layers", "aligned")
    assert_close(torch.compile(twin, backend="eager", fullgraph=is_whole)(images), model(images), atol=1e-4, rtol=0)
    # Split dropout leaves the graph at the head.
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=is_whole and "SDropout" not in describe(model))
    for network in (model, compiled):
        torch.manual_seed(1)
        network.train()(images).square().mean().sqrt().backward()
    assert_close(gradients(twin), gradients(model), atol=1e-3, rtol=1e-3)


def test_moving_a_model_in_inference_mode_leaves_it_loadable():
    model = convert_model(small_resnet(), *MIXES["all"])
    with torch.inference_mode():
        model.to("cpu")
    with unchanged(model):
        model.load_state_dict(model.state_dict())


def test_a_kind_of_recipe_replaces_the_earlier_one():
    plain, images = small_resnet(), torch.randn(2, 3, 40, 33)
    stepwise = convert_model(copy.deepcopy(plain), FME(layers="layer2"), RPC(layers="layer1.*"), SDropout(p=0.5))
    for recipe in (FRPC(), SDropout(p=0.1), FME(views="c2")):
        convert_model(stepwise, recipe)
    direct = convert_model(plain, FME(views="c2"), FRPC(), SDropout(p=0.1))
    assert snapshot(stepwise) == snapshot(direct)
    assert torch.equal(stepwise(images), direct(images))


def pooled_layers(model):
    return [key.removesuffix(".anyangle_kinds") for key in model.state_dict() if key.endswith("anyangle_kinds")]


def test_default_layers_are_the_backbones_last_three():
    assert pooled_layers(convert_model(small_resnet())) == ["layer4.0.conv2", "layer4.1.conv1", "layer4.1.conv2"]
    with torch.device("meta"):
        for name, prefix in (("fasterrcnn_resnet50_fpn", "backbone.body."), ("fcn_resnet50", "backbone.")):
            model = convert_model(torchvision.models.get_model(name, weights_backbone=None), FRPC())
            assert pooled_layers(model) == [f"{prefix}layer4.{block}.conv2" for block in range(3)]


def test_a_pattern_passes_over_ineligible_layers():
    model = convert_model(lively(torchvision.models.resnet18()), RPC(layers=["layer4.0.*", "conv1"]))
    assert pooled_layers(model) == ["conv1", "layer4.0.conv1", "layer4.0.conv2"]


def test_describe():
    model = convert_model(small_sequential(), SDropout(), RPC(layers="3"), FME())
    assert describe(model) == (
        "Sequential\n"
        "  recipe    where    what\n"
        "  FME       up to 6  4 views (c4), max, align=none\n"
        "  RPC       3        8 turned, 0 flipped and 8 plain filters\n"
        "  SDropout  8        p=0.25\n"
        "Outputs: 'b c'.\n"
        "Covers: forward.\n"
        "Invariant: exact under quarter turns, in eval mode."
    )
    assert describe(nn.ModuleDict({"net": model})).startswith("Sequential at 'net'")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda: FRPC(layers=["layer4.0.conv3"]), "matches no module. Did you mean 'layer4.0.conv2'.*'layer1.0.conv1'"),
        (lambda: FRPC(layers=["layer4.*", "layr3.*"]), "'layr3.*' matches no module"),
        (lambda: FRPC(layers=["layer4.0.downsample.0"]), "1×1.*choices are: 'conv1'"),
        (lambda: FRPC(layers=["*.bn1"]), "matches no eligible layer"),
        (lambda: FRPC(layers=["fc"]), "Linear, not a Conv2d"),
        (lambda: FRPC(layers=["layer4"]), r"write 'layer4\.\*'"),
        (lambda: FRPC(layers=[]), "must list module names"),
        (lambda: FRPC(rotate=0.7, flip=0.4), "sum past 1"),
        (lambda: FRPC(rotate=-0.1), "from 0 to 1"),
        (lambda: FRPC(rotate="half"), "from 0 to 1"),
        (lambda: FRPC(rotate=0, flip=0), "no filter"),
        (lambda: FRPC(rotate=0.001, flip=0), "no eligible layer"),
        (lambda: FRPC(select="best"), "'isotropic', 'random'"),
        (lambda: RPC(flip=0.25), "use FRPC"),
        (lambda: FME(through="layer5"), "no module. Did you mean 'layer4'.*'layer3'"),
        (lambda: FME(through="fc"), "no spatial map.*'layer4'"),
        (lambda: FME(through="global_pool"), "no spatial map.*'layer4'"),
        (lambda: FME(through="global_pool.flatten"), "no spatial map"),
        (lambda: FME(layers=["fc"]), "no spatial map"),
        (lambda: FME(layers=["layer9"]), "matches no module"),
        (lambda: FME(through="layer3", layers=["layer4"]), "not both"),
        (lambda: FME(reduce="sum"), "'max', 'mean', 'median'"),
        (lambda: FME(whole=True, through="layer3"), "stop before"),
        (lambda: FME(whole="yes"), "True or False"),
        (lambda: FME(methods=["forward_heads"]), "no method 'forward_heads'. Did you mean 'forward_head'"),
        (lambda: FME(layouts={"": "b h c"}), "no layout"),
        (lambda: FME(layouts="b c"), "must be a dict"),
        (lambda: FME(align="center"), "Did you mean 'centre'"),
        (lambda: SDropout(p=1), "between 0 and 1"),
        (lambda: SDropout(p=0.5, layers=["fc"]), "Linear.*choices are: 'forward_head'"),
        (lambda: FME, r"Call it: FME\(\)"),
        (lambda: "fme", "Expected a recipe"),
    ],
)
@pytest.mark.parametrize("earlier", [[], MIXES["all"]])
def test_bad_recipes_change_nothing(recipe, message, earlier):
    model = convert_model(small_resnet(), *earlier) if earlier else small_resnet()
    with unchanged(model), pytest.raises((ValueError, TypeError), match=message):
        convert_model(model, *good_recipes_then(recipe()))


def good_recipes_then(bad):
    return [good for good in (FME(views="c2"), FRPC(), SDropout(p=0.1)) if not isinstance(bad, type(good))] + [bad]


def test_bad_models():
    with pytest.raises(ValueError, match="takes one FRPC"):
        convert_model(small_resnet(), FRPC(), RPC())
    with pytest.raises(TypeError, match=r"nn\.Module"):
        convert_model("resnet18")
    with pytest.raises(TypeError, match="before wrapping"):
        convert_model(torch.compile(small_resnet()))
    with pytest.raises(ValueError, match="'0' inside this model is converted already"):
        convert_model(nn.Sequential(convert_model(small_resnet())))
    with pytest.raises(ValueError, match="no dropout in the head"):
        convert_model(torchvision.models.resnet18(), SDropout(p=0.5))
    with pytest.raises(ValueError, match="has no forward"):
        convert_model(nn.ModuleDict({"net": small_sequential()}), FME())
    patched = small_sequential()
    patched.forward = patched.forward
    with pytest.raises(ValueError, match="replaced on the instance"):
        convert_model(patched, FME())


def test_recipes_are_plain_frozen_data(recipes):
    for recipe in recipes:
        assert Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe
        assert Recipe.from_dict(yaml.safe_load(yaml.safe_dump(recipe.to_dict()))) in {recipe}
        with pytest.raises(dataclasses.FrozenInstanceError):
            recipe.layers = None
    with pytest.raises(ValueError, match="Did you mean 'views'"):
        Recipe.from_dict({"recipe": "FME", "view": "c4"})


def test_docstring_examples():
    modules = [module for name, module in sys.modules.items() if name.startswith("anyangle.")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_detectron2_plugin_says_how_to_get_its_host():
    code = "import sys; sys.modules['detectron2'] = None; import anyangle_detectron2"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "conda install -c conda-forge detectron2" in result.stderr
