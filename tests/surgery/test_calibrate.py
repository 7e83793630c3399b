import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from anyangle import FME, FRPC, RPC, calibrate, convert_model, revert_model
from support import small_resnet, small_sequential, snapshot, train_steps, unchanged


@pytest.fixture
def images():
    return torch.randn(24, 3, 64, 64)


def changed_keys(before, after):
    return {key for key in before if not torch.equal(before[key], after[key])}


def test_only_the_disturbed_statistics_change(images):
    model = convert_model(small_resnet(), FRPC()).train()
    model.layer1.eval()
    before, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    assert calibrate(model, images.split(8)) is model
    norms = ("layer4.0.bn2", "layer4.1.bn1", "layer4.1.bn2")  # Not the shortcut's, though it runs after one.
    assert changed_keys(before, model.state_dict()) == {f"{n}.running_{s}" for n in norms for s in ("mean", "var")}
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(
    "as_batches",
    [
        lambda images: images,
        lambda images: images.double().split(5),
        lambda images: iter(images.split(1)),
        lambda images: DataLoader(TensorDataset(images, torch.zeros(len(images))), batch_size=7),
    ],
)
def test_statistics_are_those_of_the_images(images, as_batches):
    model = calibrate(convert_model(small_sequential(), RPC(layers="3")), as_batches(images))
    variance, mean = torch.var_mean(model[:4](images), (0, 2, 3))
    assert_close((model[4].running_mean, model[4].running_var), (mean, variance))


def test_later_norms_see_calibrated_input(images):
    model = calibrate(convert_model(small_sequential(), RPC()), [images])
    variance, mean = torch.var_mean(model[:4](images), (0, 2, 3))
    assert_close((model[4].running_mean, model[4].running_var), (mean, variance))


def test_revert_brings_the_outputs_back_bit_for_bit(images):
    model = small_resnet()
    expected = model(images)
    with unchanged(model):
        calibrate(convert_model(model, FME(), FRPC()), images)
        calibrate(convert_model(model, FME(views="c2")), images * 2)
        twin = copy.deepcopy(model).double()
        revert_model(model)
    assert torch.equal(model(images), expected)
    assert torch.equal(revert_model(twin).float()(images), expected)


def test_replacing_the_recipe_brings_the_statistics_back(images):
    plain = small_resnet()
    model = calibrate(convert_model(copy.deepcopy(plain), FRPC()), images)
    assert snapshot(convert_model(model, RPC())) == snapshot(convert_model(plain, RPC()))


@pytest.mark.parametrize("norms_are_frozen", [False, True])
def test_training_makes_the_statistics_stay(images, norms_are_frozen):
    model = calibrate(convert_model(small_resnet(), FRPC()), images)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and norms_are_frozen:
            norm.momentum = 0
    trained = copy.deepcopy(train_steps(model, fused=True).state_dict())
    assert not changed_keys(revert_model(model).state_dict(), trained)


def test_a_model_without_pooled_filters_needs_nothing(images):
    model = convert_model(small_resnet(), FME())
    with unchanged(model):
        calibrate(model, images)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda images: [], "no images"),
        (lambda images: [images[:1]], "more images"),
        (lambda images: [images, images * torch.nan], "Batch 1 holds NaN"),
        (lambda images: [images, images * 1e30], "overflow"),
        (lambda images: [images, images[0]], "4 dimensions"),
        (lambda images: [images.byte()], "uint8"),
        (lambda images: [{"image": images}], "keyword argument 'image'"),
    ],
)
def test_bad_batches_change_nothing(images, batches, message):
    model = convert_model(small_resnet(), FRPC()).train()
    with unchanged(model), pytest.raises((ValueError, TypeError), match=message):
        calibrate(model, batches(images))
    assert model.training


def test_a_plain_model_is_refused(images):
    with pytest.raises(ValueError, match="convert_model"):
        calibrate(small_resnet(), images)
