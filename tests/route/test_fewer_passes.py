"""Routing by content, by agreement and through a borrowed router."""

import copy
import functools
import io
import math

import onnxruntime
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data as samples
from timm.models._hub import save_for_hf
from torch import nn
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

from anyangle import FRPC, Route, calibrate, convert_model, describe, orientation, recorded_recipes, restore_model
from reference import turn
from support import gradients, scenes, turn_error, unchanged
from zoo.case import as_if_trained, pictures
from zoo.parts import Segmenter, Unpooled
from zoo.tokens import VisionTransformer


class Corner(Unpooled):
    """Its answer depends much on the view."""

    def __init__(self, classes=5):
        super().__init__()
        self.fc = nn.Linear(8, classes)

    def forward(self, images):
        maps = self.body(images)
        return self.fc(maps[..., :2, :2].mean((2, 3)) - maps.mean((2, 3)))


def corner(classes=5):
    return as_if_trained(Corner(classes))


def rows_seen(model, *arguments):
    seen = []
    with model.body.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        return model(*arguments), seen


def views_by_content(image, mirrors=(False,)):
    """Best first: the light falls from the top, and a little from the left."""

    def score(view):
        grey = view.double().mean((0, 1))
        down, across = (torch.linspace(1, -1, length).double() for length in grey.shape)
        return ((grey - grey.mean()) * (down[:, None] + math.tan(math.pi / 8) * across)).sum()

    return sorted((turn(image.flip(3) if flip else image, k) for flip in mirrors for k in range(4)), key=score)[::-1]


def by_agreement(plain, image, mirrors):
    views, scores = views_by_content(image, mirrors), []
    for count, view in enumerate(views, 1):
        scores.append(plain(view)[0])
        mean = torch.stack(scores).mean(0)
        best, second = mean.sort(descending=True).values[:2]
        doubt = math.sqrt((len(views) - count) / ((len(views) - 1) * count))
        if count == 2 if len(mean) == 2 else best - second > doubt * mean.std():
            break
    return mean, count


@functools.cache
def routed(by, views="c4"):
    torch.manual_seed(0)
    if by != "borrowed":
        return convert_model(corner(), Route(views, by))
    model = convert_model(as_if_trained(VisionTransformer()), Route(views, cost=1e4, router="test_resnet"))
    return calibrate(model, scenes(48, (32, 32)).split(16))


@pytest.mark.parametrize("size", [(12, 12), (11, 16)])
def test_content_is_one_plain_pass_on_the_best_view_and_trains_as_that(size):
    plain, images = corner().train(), pictures(6, size)
    model = convert_model(copy.deepcopy(plain), Route(by="content"))
    best = [views_by_content(image[None])[0] for image in images]
    (actual, seen), expected = rows_seen(model, images), torch.cat([plain(view) for view in best])
    assert_close(actual, expected)
    assert sum(seen) == 6
    for output in (actual, expected):
        output.square().sum().backward()
    assert_close(gradients(model), gradients(plain), atol=1e-4, rtol=1e-4)
    assert torch.equal(turn(turn(images)[:1], -int(orientation(model, turn(images)).degrees[0]) // 90), best[0])


def test_a_jpeg_copy_keeps_its_view():
    def degrees(crops):
        return orientation(routed("content"), torch.stack([to_tensor(crop) for crop in crops])).degrees

    def as_jpeg(crop):
        crop.save(file := io.BytesIO(), "JPEG", quality=90)
        return Image.open(file)

    photo = Image.fromarray(samples.chelsea())
    crops = [photo.crop((x, y, x + 64, y + 64)) for x in range(0, 380, 19) for y in range(0, 230, 23)]
    assert len(degrees(crops).unique()) == 4
    assert (degrees(crops) == degrees(map(as_jpeg, crops))).float().mean() >= 0.98


@pytest.mark.parametrize(("views", "mirrors"), [("c4", (False,)), ("d4", (False, True))])
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("scale", [1, 1000])
@torch.no_grad()
def test_agreement_is_the_mean_up_to_its_stop_whatever_the_scale_or_the_batch(views, mirrors, classes, scale):
    plain, images = corner(classes), pictures(24, (10, 13))
    expected, counts = zip(*(by_agreement(plain, image[None], mirrors) for image in images), strict=True)
    assert set(counts) == {2} if classes == 2 else len(set(counts)) > 2
    plain.fc.weight *= scale
    plain.fc.bias *= scale
    model = convert_model(plain, Route(views, "agreement"))
    for size in (1, 24):
        assert_close(torch.cat([model(batch) for batch in images.split(size)]) / scale, torch.stack(expected))


@torch.no_grad()
def test_late_rounds_run_ahead_to_fill_their_batch():
    model, images = routed("agreement", "d4"), pictures(40, (12, 12))
    counts = [by_agreement(corner(), image[None], (False, True))[1] for image in images]
    slow = images[counts.index(max(counts))][None]
    assert max(counts) > 5
    assert rows_seen(model, slow)[1] == [1, 4, 3]
    assert rows_seen(model, images[counts.index(1)][None])[1] == [1]


@settings(max_examples=40)
@given(
    by=st.sampled_from(["content", "agreement", "borrowed"]),
    views=st.sampled_from(["c4", "d4"]),
    size=st.tuples(st.integers(8, 20), st.integers(8, 20)),
    is_square=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@torch.no_grad()
def test_exact_on_any_symmetric_or_blank_image_in_any_batch(by, views, size, is_square, dtype):
    model, images = copy.deepcopy(routed(by, views)).to(dtype), pictures(6, (size[0], size[not is_square]))
    images[0], images[1] = 0, 0.3
    images[2], images[3] = images[2] + turn(images[2], 2), images[3] + images[3].flip(2)
    images[4] = sum(turn(images[4], quarters) for quarters in range(4)) if is_square else images[4]
    images = images.to(dtype)
    outputs = model(images)
    tolerance = max(1e-5, torch.finfo(dtype).eps) * outputs.abs().max()
    assert turn_error(model, images) <= tolerance
    assert (torch.cat([model(image[None]) for image in images]) - outputs).abs().max() <= 2 * tolerance


def test_content_turns_a_mask_with_its_image():
    model, images = convert_model(Segmenter(), Route("d4", "content")), pictures(3, (9, 14))
    images[0] = images[0] + turn(images[0], 2)
    assert_close(model(turn(images)), turn(model(images)))
    assert_close(model(images.flip(3)), model(images).flip(3))


@pytest.mark.parametrize("classes", [1, 2, 5])
@torch.no_grad()
def test_calibration_meets_the_answer_of_all_views_or_a_cost(classes):
    def answers(scores):
        return scores.argmax(1) if classes > 1 else scores[:, 0] > 0

    plain, images = corner(classes), pictures(300, (10, 10))
    expected = answers(sum(plain(turn(images, quarters)) for quarters in range(4)))
    model = calibrate(convert_model(corner(classes), Route(by="agreement")), images.split(100))
    assert (answers(model(images)) == expected).float().mean() >= 0.99
    cheap = calibrate(convert_model(corner(classes), Route(by="agreement", cost=1.5)), images.split(100))
    assert 1.3 < sum(rows_seen(cheap, images)[1]) / 300 < 1.55 < sum(rows_seen(model, images)[1]) / 300 < 3.9
    loaded = convert_model(corner(classes), Route(by="agreement", cost=1.5))
    loaded.load_state_dict(cheap.state_dict())
    for each in (loaded, convert_model(copy.deepcopy(cheap), Route(by="agreement", cost=1.5))):
        assert_close(each(images), cheap(images))


def test_agreement_trains_on_the_first_view():
    model, images = convert_model(corner(), Route(by="agreement")).train(), pictures(5, (10, 10))
    assert_close(model(images), routed("content")(images))


@torch.no_grad()
def test_a_borrowed_router_finds_up_for_a_transformer_and_travels_in_its_checkpoint(monkeypatch):
    model, images = routed("borrowed"), scenes(4, (32, 48))
    assert orientation(model, turn(images)).degrees.tolist() == [90] * 4
    assert_close(model(turn(images)), as_if_trained(VisionTransformer())(images))
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)
    assert_close(restore_model(VisionTransformer(), model.state_dict()).eval()(turn(images)), model(images))


@torch.no_grad()
def test_a_borrowed_router_takes_any_channels_and_scale_within_its_cost():
    def grey(count):
        return 1000 + 200 * scenes(count, (96, 96))[:, :1]

    model = convert_model(timm.create_model("resnet10t", in_chans=1).eval(), Route(router="test_resnet"), FRPC())
    calibrate(model, grey(48).split(16))
    assert orientation(model, turn(grey(3), 2)).degrees.tolist() == [180] * 3
    assert 1 < model._anyangle_router.settings.held_out_cost <= 1.25


def test_a_router_runs_no_more_views_than_its_cost_allows():
    model = calibrate(convert_model(corner(), Route(cost=2)), scenes(60, (48, 48), light=0.2).split(20))
    assert sum(rows_seen(model, torch.randn(50, 3, 48, 48) / 100)[1]) <= 2 * 50 + 10  # A few may tie.


@pytest.mark.parametrize("by", ["content", "agreement", "confidence", "borrowed"])
@torch.no_grad()
def test_export_and_onnx_give_the_same_answers_at_any_batch(by):
    model, images = routed(by), torch.cat([pictures(11, (32, 32)), torch.zeros(1, 3, 32, 32)])
    if by == "borrowed":
        host = timm.create_model("test_vit", img_size=32, depth=1).eval()
        model = calibrate(convert_model(host, Route(cost=100, router="test_resnet")), scenes(40, (32, 32)))
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    for batch in (images, images[:1]):
        (served,) = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        assert_close([program.module()(batch), torch.from_numpy(served)], [model(batch)] * 2, atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_exported_route_runs_only_the_chosen_views():
    images = pictures(5, (12, 12))
    module = torch.export.export(routed("content"), (images,)).module()
    with torch.profiler.profile(record_shapes=True) as profile:
        module(images)
    assert {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::conv2d"} == {5}


@torch.no_grad()
def test_a_model_that_asks_for_its_batchs_length_exports_with_every_view():
    model, images = convert_model(as_if_trained(VisionTransformer()), Route(by="content")), pictures(3, (16, 16))
    with pytest.warns(UserWarning, match="runs every view"):
        assert_close(torch.export.export(model, (images,)).module()(images), model(images))


@pytest.mark.parametrize("by", ["content", "agreement"])
def test_the_hosts_passes_are_compiled(by):
    def backend(graph, example):
        convolutions.append(sum(node.target is torch.conv2d for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    convolutions, images = [], pictures(6, (12, 12))
    assert_close(torch.compile(copy.deepcopy(routed(by)), backend=backend)(images), routed(by)(images))
    assert 2 in convolutions


def test_timms_names_take_the_options_and_keep_them(tmp_path):
    def recipe(model):
        return recorded_recipes(model.state_dict())[0]

    assert recipe(timm.create_model("test_vit_route")) == Route(by="agreement")
    assert recipe(timm.create_model("test_vit_route", num_classes=0)) == Route(by="content")
    assert recipe(timm.create_model("test_vit_route", route_router="resnet18")) == Route(router="resnet18")
    model = timm.create_model("test_resnet_route", route_views="d4", route_cost="1.5").eval()
    save_for_hf(calibrate(model, scenes(40)), tmp_path, safe_serialization=True)
    reopened = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert recipe(reopened) == Route("d4", "agreement", 1.5)
    assert "threshold" in describe(model) == describe(reopened)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Route(by="content", cost=2), "cost would be ignored"),
        (lambda: Route(by="agreement", router="resnet18"), "by='router'"),
        (lambda: convert_model(Segmenter(), Route(by="agreement"))(pictures(1, (8, 8))), "needs class scores"),
        (lambda: timm.create_model("test_resnet_route", num_classes=0, route_by="agreement"), "by='content'"),
        (lambda: convert_model(VisionTransformer(), Route()), "router='resnet18'"),
        (lambda: calibrate(convert_model(corner(), Route(router="resnet81")), scenes(40)), "Did you mean 'resnet18'"),
        (lambda: calibrate(convert_model(corner(), Route(router="hf-hub:a/b")), scenes(40)), "timm has no model"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_too_few_images_leave_agreement_as_it_was():
    model = convert_model(corner(), Route(by="agreement"), FRPC())
    with unchanged(model), pytest.raises(ValueError, match="Agreement needs 40"):
        calibrate(model, scenes(10))
