import copy
import json

import pytest
import timm
import torch
from timm.models import group_parameters
from timm.models._hub import save_for_hf
from timm.utils import ModelEmaV3
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FME, FRPC, RPC, SDropout, convert_model, describe, recorded_recipes, revert_model
from reference import turn
from support import gradients, lively, train_steps, turn_error

# Small members of each family, and the ways to pad and to group.
FAMILIES = [
    "resnet10t",
    "mobilenetv2_035",
    "tf_mobilenetv3_small_075",
    "test_efficientnet",
    "test_convnext",
    "regnety_002",
    "densenet121",
    "vgg11_bn",
    "zfnet",
]
SUFFIXES = ["_fme", "_rpc", "_frpc"]


def create(name, **options):
    if name.startswith("zfnet"):
        options["width"] = 0.125
    if name.startswith("vgg"):
        options["mlp_ratio"] = 0.125
    return lively(timm.create_model(name, **options), options.get("in_chans", 3))


def recipes_of(model):
    return recorded_recipes(model.state_dict())


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_pretrained_models_match_the_paper_and_stay_invariant(name):
    plain, model = (timm.create_model(each, pretrained=True).eval() for each in (name, f"{name}_fme.a1_in1k"))
    assert model.pretrained_cfg == {**plain.pretrained_cfg, "architecture": f"{name}_fme"}
    inputs = [torch.randn(1, 3, *size) for size in [(224, 224), (225, 225), (97, 160), (33, 33)]]
    with torch.no_grad():
        for images in inputs:
            expected = plain.fc(reference.ensemble(plain.forward_features, images).mean((2, 3)))
            assert_close(model(images), expected, atol=1e-4, rtol=0)
            assert turn_error(model, images) < 1e-4
    assert turn_error(plain, inputs[0]) > 0.01
    train_steps(model, size=(64, 72))
    assert not torch.equal(model.conv1.weight, plain.conv1.weight)
    assert all(turn_error(model, images) < 1e-4 for images in inputs)


@pytest.mark.parametrize("options", [{}, {"num_classes": 3, "in_chans": 1}, {"features_only": True}])
def test_pretrained_by_name_equals_converting_the_plain_model(options):
    torch.manual_seed(0)
    model = timm.create_model("resnet18_frpc", pretrained=True, **options)
    torch.manual_seed(0)
    expected = convert_model(timm.create_model("resnet18", pretrained=True, **options), FRPC())
    assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_the_registry():
    names = set(timm.list_models(module="converted"))
    for base in [*FAMILIES, "wide_resnet50_2", "mobilenetv3_large_100", "efficientnet_b0", "regnetz_b16"]:
        assert {base + suffix for suffix in [*SUFFIXES, "_route"]} <= names
    tags = timm.list_pretrained("resnet18.*")
    assert timm.list_pretrained("resnet18_fme.*") == [tag.replace(".", "_fme.", 1) for tag in tags]
    assert timm.get_pretrained_cfg("resnet18_rpc.tv_in1k").hf_hub_id == "timm/resnet18.tv_in1k"
    with pytest.raises(RuntimeError, match="Invalid pretrained tag"):
        timm.create_model("resnet18_fme.no_such_tag")
    assert "Invariant:" in describe(timm.create_model("anyangle"))


@pytest.mark.parametrize("base", FAMILIES)
def test_fme_names_are_invariant_on_every_path(base):
    model, images = create(base + "_fme", num_classes=5).double(), torch.randn(2, 3, 70, 97).double()
    plain = revert_model(copy.deepcopy(model))
    assert turn_error(model, images) < min(1e-9, turn_error(plain, images) / 50)
    with torch.no_grad():
        features = model.forward_features(images)
        assert_close(features, reference.ensemble(plain.forward_features, images), atol=1e-4, rtol=1e-4)
        assert features.is_contiguous()
        assert_close(model.forward_head(features), model(images))
        assert turn_error(model.forward_head, features * 2) < 1e-4
        last, maps = model.forward_intermediates(images)
        assert_close(last, features)
        expected = reference.ensemble(lambda x: plain.forward_intermediates(x)[1][1], images)
        assert_close(maps[1], expected, atol=1e-4, rtol=1e-4)
    model.reset_classifier(3)
    assert model(images).shape == (2, 3)
    assert turn_error(model, images) < 1e-4
    assert group_parameters(model, model.group_matcher()) == group_parameters(plain, plain.group_matcher())


def test_vggs_ensemble_reaches_through_its_first_fully_connected_layer():
    model, images = create("vgg11_bn_fme", num_classes=5), torch.randn(1, 3, 224, 256)
    plain = revert_model(copy.deepcopy(model))
    with torch.no_grad():
        merged = reference.ensemble(lambda x: plain.pre_logits.fc1(plain.features(x)).relu(), images)
        assert_close(model(images), plain.head(plain.pre_logits.fc2(merged).relu()))
        features = model.forward_features(images)
        assert_close(model.forward_head(features.mul_(2)), model.forward_head(features.clone()))


@pytest.mark.parametrize(
    ("base", "options"),
    [
        *[(base, {}) for base in FAMILIES],
        *[("resnet10t", {"feature_cls": kind}) for kind in ("hook", "dict", "getter", "fx")],
        ("test_efficientnet", {"feature_location": "expansion"}),
    ],
)
@torch.no_grad()
def test_features_only_is_equivariant(base, options):
    model, images = create(base + "_fme", features_only=True, **options), torch.randn(1, 3, 64, 96)
    assert "align=centre" in describe(model)
    maps, turned = model(images), model(turn(images))
    plain_maps = revert_model(copy.deepcopy(model))(images)
    assert type(maps) is type(plain_maps)
    for level in maps if isinstance(maps, dict) else range(len(plain_maps)):
        assert maps[level].shape == plain_maps[level].shape
        assert_close(turned[level], turn(maps[level]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("base", "size"), [("resnet18", 65), ("test_efficientnet", 65), ("test_convnext", 64)])
@torch.no_grad()
def test_alignment_moves_nothing_where_the_views_agree(base, size):
    model = create(base + "_fme", features_only=True)
    unaligned = convert_model(copy.deepcopy(model), FME(align="none"))
    symmetric, lopsided = torch.randn(1, 3, size, size + 32), torch.randn(1, 3, size + 7, size + 7)
    assert_close(model(symmetric), unaligned(symmetric), atol=0, rtol=0)
    assert not torch.allclose(model(lopsided)[-1], unaligned(lopsided)[-1], atol=1e-2)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("base", FAMILIES)
def test_training_with_split_dropout_and_checkpointing(base, suffix):
    options = {"num_classes": 5, "in_chans": 1, "split_dropout": True, "drop_rate": 0.25}
    model = create(base + suffix, **options)
    model.reset_classifier(4)
    assert "p=0.25" in describe(model)
    if base.startswith("vgg"):  # timm has no checkpointing for it.
        assert type(model.train()(torch.randn(2, 1, 64, 64))) is not torch.Tensor
    else:
        assert_checkpointing_changes_nothing(model, torch.randn(2, 1, 64, 64))
        assert type(model(torch.randn(2, 1, 64, 64))) is not torch.Tensor


def saved_bytes_and_gradients(model, images):
    saved = []
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes) or tensor, lambda t: t):
        output = model(images)
    sum(part.square().mean() for part in (output if isinstance(output, list) else [output])).backward()
    return sum(saved), gradients(model)


def assert_checkpointing_changes_nothing(model, images):
    all_bytes, expected = saved_bytes_and_gradients(model.train(), images)
    model.set_grad_checkpointing()
    fewer_bytes, actual = saved_bytes_and_gradients(model, images)
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert fewer_bytes < all_bytes


CUTS = [
    ("resnet10t", "layer3"),
    ("test_efficientnet", "blocks.2"),
    ("test_convnext", "stages.2"),
    ("test_convnext", "stages.2.blocks.0"),
    ("regnety_002", "s3.b2"),
    ("densenet121", "features.denseblock2"),
]


@pytest.mark.parametrize(("base", "name"), CUTS)
@pytest.mark.parametrize("option", ["fme_through", "fme_layers"])
@pytest.mark.parametrize("features_only", [False, True])
def test_cuts_and_stages_hold_under_checkpointing(base, name, option, features_only):
    model = create(base + "_fme", features_only=features_only, **{option: name})
    assert_checkpointing_changes_nothing(model, torch.randn(2, 3, 64, 80))


@pytest.mark.parametrize(("base", "name"), CUTS)
@pytest.mark.parametrize("option", ["fme_through", "fme_layers"])
@torch.no_grad()
def test_cuts_and_stages_hold_in_forward_intermediates(base, name, option):
    model, images = create(base + "_fme", **{option: name}), torch.randn(2, 3, 64, 80)
    plain = revert_model(copy.deepcopy(model))
    last, maps = model.forward_intermediates(images)
    assert_close(last, model.forward_features(images))
    assert not torch.allclose(last, plain.forward_features(images), atol=1e-3)
    first = {"indices": [0], "stop_early": True, "intermediates_only": True}
    assert_close(model.forward_intermediates(images, **first), maps[:1])
    if option == "fme_through":
        expected = reference.ensemble(lambda x: plain.forward_intermediates(x, **first)[0], images)
        assert_close(maps[0], expected, atol=1e-4, rtol=1e-4)


def test_a_path_that_would_skip_an_ensemble_is_an_error():
    model = create("test_convnext_fme", fme_layers="stages")
    with pytest.raises(RuntimeError, match="children of 'stages' one by one"):
        model.forward_intermediates(torch.randn(1, 3, 64, 64))


def test_ema_follows_its_own_weights():
    model = create("resnet10t_fme", frpc_rotate=0.5, split_dropout=True, drop_rate=0.2, num_classes=5)
    ema, images = ModelEmaV3(model, decay=0.5), torch.randn(1, 3, 40, 33)
    start = model.conv1[0].weight.clone()
    ema.update(train_steps(model), step=10)
    assert_close(ema.module.conv1[0].weight, (start + model.conv1[0].weight) / 2)
    assert not torch.allclose(ema(images), model(images))
    model.load_state_dict(ema.module.state_dict())
    assert torch.equal(ema(images), model(images))


def test_options_as_values_and_as_text():
    expected = (FME("d4", "mean", layers=["layer3", "layer4"]), FRPC(0.5, 0.125, select="random", seed=3), SDropout())
    values = {"fme_layers": ["layer3", "layer4"], "frpc_rotate": 0.5, "frpc_flip": 0.125, "frpc_seed": 3}
    names = {"fme_views": "d4", "fme_reduce": "mean", "frpc_select": "random", "drop_rate": 0.1}
    text = {key: str(value) for key, value in values.items()}
    for options in (values, text, {**text, "fme_layers": "layer3,layer4"}):
        for name, split in (("test_resnet_fme", True), ("test_resnet_rpc", "true")):
            assert recipes_of(timm.create_model(name, split_dropout=split, **options, **names)) == expected
    assert recipes_of(timm.create_model("test_resnet_rpc", split_dropout="False", drop_rate=0.1)) == (RPC(),)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("test_resnet_fme", {"fme_view": "c4"}, "Did you mean 'views'"),
        ("test_resnet_fme", {"fme_views": "c4x"}, "Unknown view"),
        ("test_resnet_frpc", {"frpc_rotate": 0.9}, "sum past 1"),
        ("test_resnet_fme", {"split_dropout": True}, "drop_rate"),
        ("test_resnet_fme", {"split_dropout": 0.5}, "True or False"),
        ("test_resnet_fme", {"split_dropout": True, "features_only": True}, "needs a head"),
        ("test_resnet_fme", {"fme_through": "layer2", "features_only": True, "feature_cls": "hook"}, "hooks"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        timm.create_model(name, **options)


SAVED = {
    "name": lambda: create("test_resnet_fme"),
    "options": lambda: create("test_convnext_frpc", frpc_flip=0.5, fme_views="d4", split_dropout=True, drop_rate=0.3),
    "one recipe": lambda: convert_model(create("test_resnet"), FME(reduce="mean")),
    "dropout alone": lambda: convert_model(create("test_efficientnet", drop_rate=0.3), SDropout()),
    "mix": lambda: convert_model(create("test_resnet"), FME(through="layer3"), RPC(layers="layer2.*"), SDropout(0.2)),
    "converted again": lambda: convert_model(create("test_resnet_fme", fme_views="d4"), FME(views="c2"), FRPC()),
    "reverted": lambda: revert_model(create("test_resnet_fme", fme_views="d4")),
    "family without names": lambda: convert_model(create("test_byobnet"), FME(), FRPC()),
    "zfnet": lambda: create("zfnet_psrf"),
    "zfnet converted": lambda: convert_model(create("zfnet_psr_half"), FME(), FRPC()),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("safe", [False, True])
def test_save_for_hf_comes_back_converted(tmp_path, how, safe):
    model, images = SAVED[how](), torch.randn(2, 3, 64, 80)
    model.reset_classifier(7)
    train_steps(model, steps=1, size=(64, 64))
    for folder in (tmp_path / "first", tmp_path / "again"):
        save_for_hf(model, folder, safe_serialization=safe)
        loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        assert describe(loaded) == describe(model)
        assert torch.equal(loaded(images), model(images))
        assert "state_dict" not in loaded.pretrained_cfg
        model = loaded
    assert describe(timm.create_model(f"local-dir:{folder}")) == describe(model)
    assert describe(timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=2)) == describe(model)


def test_the_record_supplies_options_that_the_config_lacks(tmp_path):
    model = create("test_resnet_fme", fme_views="d4", split_dropout=True, drop_rate=0.3)
    save_for_hf(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architecture"] == "test_resnet_fme"
    del config["model_args"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    by_file = {"pretrained_cfg_overlay": {"file": str(tmp_path / "pytorch_model.bin")}}
    assert describe(timm.create_model(f"local-dir:{tmp_path}", pretrained=True)) == describe(model)
    assert describe(timm.create_model("test_resnet_fme", pretrained=True, **by_file)) == describe(model)
    with pytest.raises(RuntimeError, match=r"saved with .*'d4'.* ask for .*'c2'"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True, fme_views="c2")
    with pytest.raises(RuntimeError, match=r"ask for .*FRPC"):
        timm.create_model("test_resnet_frpc", pretrained=True, **by_file)


@pytest.mark.parametrize(("base", "through"), [("test_convnext", "stages.2"), ("test_efficientnet", None)])
@pytest.mark.parametrize("out_indices", [(1, 3), (1,)])
@torch.no_grad()
def test_a_saved_classifier_opens_as_features_only(tmp_path, base, through, out_indices):
    model = convert_model(create(base), FME(through=through, align="none"), FRPC(), SDropout(p=0.5))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):  # Its filters would now be chosen differently.
            layer.weight.copy_(layer.weight.flip(0))
    save_for_hf(model, tmp_path)
    extractor = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True, out_indices=out_indices)
    images = torch.randn(1, 3, 64, 80)
    assert_close(extractor.eval()(images), model.forward_intermediates(images, out_indices, intermediates_only=True))


@pytest.mark.parametrize(
    ("name", "prelu", "split", "kinds"),
    [
        ("zfnet", False, False, None),
        ("zfnet_s", False, True, None),
        ("zfnet_srf", False, True, [192, 96, 48, 48]),
        ("zfnet_p", True, False, None),
        ("zfnet_ps", True, True, None),
        ("zfnet_psr_full", True, True, [0, 384, 0, 0]),
        ("zfnet_psr_half", True, True, [192, 192, 0, 0]),
        ("zfnet_psrf", True, True, [192, 96, 48, 48]),
    ],
)
def test_zfnet_follows_the_papers_tables(name, prelu, split, kinds):
    with torch.device("meta"):
        model = timm.create_model(name)
        assert model.features[:2](torch.empty(1, 3, 224, 224)).shape == (1, 256, 13, 13)
    shapes = [tuple(layer.weight.shape) for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    convolutions = [(64, 3, 7, 7), (256, 64, 5, 5), (384, 256, 3, 3), (384, 384, 3, 3), (256, 384, 3, 3)]
    assert shapes == [*convolutions, (4096, 256 * 36), (4096, 4096), (1000, 4096)]
    assert any(isinstance(layer, nn.PReLU) for layer in model.modules()) == prelu
    assert describe(model).count("p=0.5") == 2 * split
    pooled = [hasattr(block.conv, "anyangle_kinds") for block in model.features]
    assert pooled == [False, False, *[kinds is not None] * 3]
    if kinds:
        assert model.features[2].conv.to_empty(device="cpu").anyangle_kinds.bincount(minlength=4).tolist() == kinds
