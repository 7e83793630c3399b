"""A router's pick depends on the image alone: not on the device's precision, the model's type or the batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from anyangle import FRPC, Route, convert_model, describe
from anyangle._route.precision import FullPrecision
from anyangle.extend import Inputs
from support import converted, scenes


@pytest.fixture(scope="module")
def routed():
    torch.manual_seed(0)
    return converted("route")


def scores(model, images):
    return model._anyangle_router(Inputs([images], {}))


class Tf32(TorchFunctionMode):
    """As an accelerator does by default, keep 10 bits of the mantissas that enter a convolution."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.conv2d:
            args = (*((each.view(torch.int32) + 4096 & -8192).view(torch.float32) for each in args[:2]), *args[2:])
        return func(*args, **kwargs or {})


def test_two_parts_undo_tf32(routed):
    reader = copy.deepcopy(routed._anyangle_router.reader)
    reader.takes_any_layout, views = False, [Inputs([scenes(8, (24, 24))], {})]  # Packed filters bypass conv2d.
    exact = reader(views)
    with Tf32():
        coarse = reader(views)
        with FullPrecision():
            fine = reader(views)
    assert (fine - exact).abs().max() < 1e-5 * exact.abs().max() < (coarse - exact).abs().max() / 5


def test_scores_ignore_half_precision_and_the_batch(routed):
    images = scenes(5, (40, 56)).bfloat16().float()
    expected = scores(routed, images)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(scores(routed, images), expected)
    assert torch.equal(scores(copy.deepcopy(routed).bfloat16(), images.bfloat16()), expected)
    assert_close(torch.cat([scores(routed, image[None]) for image in images]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(64, 64), (45, 70)])
def test_a_turn_only_reorders_the_scores_down_to_their_rounding(routed, size):
    images = torch.randn(8, 3, *size)
    for quarters in (1, 2, 3):
        turned = scores(routed, images.rot90(quarters, (2, 3))).roll(quarters, 1)
        assert torch.equal(turned, scores(routed, images))


def test_converting_again_keeps_the_router_only_for_the_same_route(routed):
    model, images = copy.deepcopy(routed), scenes(2)
    assert torch.equal(scores(convert_model(model, Route(), FRPC()), images), scores(routed, images))
    assert "not fitted" in describe(convert_model(model, Route(views="d4")))


def test_a_replica_of_data_parallel_refuses(routed):
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        routed._replicate_for_data_parallel()(scenes(1))
