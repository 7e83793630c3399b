import copy
import itertools
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from anyangle import FME, FRPC, SDropout, SplitDropout, convert_model, describe, revert_model
from support import gradients, small_resnet, small_sequential, unchanged

BATCH, CLASSES = 6, 4


def one_hot(labels):
    return F.one_hot(labels, CLASSES).double()


def dice(logits, labels):
    scores = logits.softmax(1)
    return 1 - 2 * (scores * one_hot(labels)).sum() / (scores.square().sum() + len(labels))


def focal(logits, labels):
    entropy = F.cross_entropy(logits, labels)
    return (1 - torch.exp(-entropy)) ** 2 * entropy


def hard_examples(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return losses[losses > losses.mean()].mean()


def margin_in_place(logits, labels):
    logits[torch.arange(len(labels)), labels] -= 0.3
    logits.view(-1).mul_(2)
    return F.cross_entropy(F.leaky_relu(logits, 0.5, inplace=True), labels)


def running_total(logits, labels):
    total, parts = torch.zeros((), dtype=logits.dtype), torch.zeros(2, dtype=logits.dtype)
    total += logits.square().mean()
    total.add_(dice(logits, labels))
    parts[0], parts[1] = total, focal(logits, labels)
    return parts.prod().sqrt()


def masked_by_prediction(logits, labels):
    weights = torch.ones(len(labels), dtype=logits.dtype)
    weights[logits.argmax(1) == labels] = 0.1
    return (weights * F.cross_entropy(logits, labels, reduction="none")).mean()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return scale * x**3

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * 3 * scale * x**2, (grad * x**3).sum()


LOSSES = {
    "cross entropy": F.cross_entropy,
    "dice": dice,
    "rmse": lambda logits, labels: F.mse_loss(logits, one_hot(labels)).sqrt(),
    "focal": focal,
    "hard examples": hard_examples,
    "margin in place": margin_in_place,
    "running total": running_total,
    "masked by prediction": masked_by_prediction,
    "checkpointed": lambda logits, labels: checkpoint(dice, logits, labels, use_reentrant=False),
    "custom function": lambda logits, labels: focal(Cube.apply(logits, torch.tensor(2.0).double()), labels),
    "custom function after a write": lambda logits, labels: dice(Cube.apply(logits.mul_(2), logits.sum()), labels),
    "label smoothing": LabelSmoothingCrossEntropy(),
    "soft targets": lambda logits, labels: SoftTargetCrossEntropy()(logits, one_hot(labels)),
    "binary": BinaryCrossEntropy(),
}


class Masked(nn.Module):
    """Ordinary dropout with a mask that the test sets."""

    def forward(self, x):
        return x * self.mask


def mean_of_branch_losses(model, names, p, shapes, seed, loss_of):
    """Equation 4 of the paper: run a plain copy once for each combination of masks."""
    plain = revert_model(copy.deepcopy(model))
    torch.manual_seed(seed)
    draws = [torch.rand(shape) for shape in shapes]
    losses = []
    for choices in itertools.product(*[(u >= p, 1 - u >= p) for u in draws]):
        for name, keep in zip(names, choices, strict=True):
            plain.set_submodule(name, Masked())
            plain.get_submodule(name).mask = keep.double() / (1 - p)
        losses.append(loss_of(plain))
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), gradients(plain)


def perceptron(layers, p):
    hidden = [module for _ in range(layers) for module in (nn.Linear(8, 8), nn.Tanh(), SplitDropout(p))]
    return nn.Sequential(*hidden, nn.Linear(8, CLASSES)).double()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("layers", "p"), [(1, 0.5), (2, 0.5), (2, 0.2), (1, 0.7)])
def test_gradient_is_that_of_the_mean_branch_loss(loss, layers, p):
    model = perceptron(layers, p)
    inputs, labels = torch.randn(BATCH, 8).double(), torch.arange(BATCH) % CLASSES
    names = [str(3 * layer + 2) for layer in range(layers)]
    value, expected = mean_of_branch_losses(
        model, names, p, [(BATCH, 8)] * layers, 7, lambda plain: LOSSES[loss](plain(inputs), labels)
    )
    torch.manual_seed(7)
    logits = model(inputs)
    assert logits.shape == (BATCH, CLASSES)
    actual = LOSSES[loss](logits, labels)
    by_grad = torch.autograd.grad(actual, list(model.parameters()), retain_graph=True)
    with torch.no_grad():
        actual.backward()
    assert actual.item() == pytest.approx(value)
    assert_close(gradients(model), expected)
    assert_close(list(by_grad), list(expected.values()))
    assert all(type(gradient) is torch.Tensor for gradient in gradients(model).values())


def test_parameter_of_a_custom_function_gets_the_mean_gradient():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(0.7))

        def forward(self, x):
            return Cube.apply(x, self.scale)

    model, inputs = perceptron(1, 0.5).append(Scaled()).double(), torch.randn(BATCH, 8).double()
    _, expected = mean_of_branch_losses(model, ["2"], 0.5, [(BATCH, 8)], 3, lambda plain: plain(inputs).norm())
    torch.manual_seed(3)
    model(inputs).norm().backward()
    assert_close(gradients(model), expected)
    assert type(model[-1].scale.grad) is torch.Tensor


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "test_efficientnet"])
def test_functional_head_dropout_of_timm(name):
    model = timm.create_model(name, num_classes=CLASSES, drop_rate=0.3).double()
    plain, images, labels = copy.deepcopy(model), torch.randn(4, 3, 32, 32).double(), torch.arange(4)
    plain.drop_rate = 0.0
    torch.manual_seed(5)
    draws = torch.rand(4, plain.head_hidden_size)
    features = plain.forward_head(plain.forward_features(images), pre_logits=True)
    branches = [plain.get_classifier()(features * keep / 0.7) for keep in (draws >= 0.3, 1 - draws >= 0.3)]
    (sum(dice(logits, labels) for logits in branches) / 2).backward()

    convert_model(model, SDropout())
    torch.manual_seed(5)
    dice(model(images), labels).backward()
    assert_close(gradients(model), gradients(plain))


def test_channel_dropout_before_pooled_filters():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout2d(0.4), nn.Conv2d(8, 8, 3)).double()
    convert_model(model, SDropout(layers=["1"]), FRPC(layers=["2"]))
    images = torch.randn(2, 3, 7, 7).double()
    _, expected = mean_of_branch_losses(
        model, ["1"], 0.4, [(2, 8, 1, 1)], 2, lambda plain: convert_model(plain, FRPC(layers=["2"]))(images).norm()
    )
    torch.manual_seed(2)
    model(images).norm().backward()
    assert_close(gradients(model), expected)


def test_at_one_half_every_unit_is_kept_once():
    inputs = torch.randn(50, 20)
    assert_close(torch.from_numpy(SplitDropout(0.5)(inputs).numpy()), inputs)


def test_eval_is_the_identity():
    inputs = torch.randn(3, 4)
    assert SplitDropout().eval()(inputs) is inputs
    model, images = small_resnet(drop_rate=0.5), torch.randn(2, 3, 32, 32)
    expected = model(images)
    actual = convert_model(model, SDropout())(images)
    assert type(actual) is torch.Tensor
    assert torch.equal(actual, expected)


def test_what_a_training_loop_does_with_the_output():
    logits = perceptron(2, 0.5)(torch.randn(BATCH, 8).double())
    loss = logits.square().mean()
    assert f"{loss:.3f}" == f"{loss.item():.3f}"
    assert "tensor(" in repr(logits)
    assert len(logits) == len(list(logits)) == logits.size(0) == BATCH
    assert set(logits.argmax(1).tolist()) <= set(range(CLASSES))
    assert logits.topk(2).indices.cpu().numpy().shape == (BATCH, 2)
    assert len(logits.argmax(1).unique()) == len(set(logits.argmax(1).tolist()))
    assert torch.isfinite(loss)
    mean = torch.from_numpy(logits.detach().numpy())
    for kept in (pickle.loads(pickle.dumps(logits.detach())), copy.deepcopy(logits.detach())):
        assert type(kept) is torch.Tensor
        assert_close(kept, mean)


def test_losses_of_many_passes_add_up_without_more_branches():
    model, inputs = perceptron(2, 0.5), torch.randn(BATCH, 8).double()
    torch.manual_seed(1)
    for _ in range(20):
        model(inputs).norm().backward()
    expected = gradients(model)
    model.zero_grad()
    torch.manual_seed(1)
    sum(model(inputs).norm() for _ in range(20)).backward()
    assert_close(gradients(model), expected)


def test_gradient_with_respect_to_the_output():
    logits = perceptron(1, 0.5)(torch.randn(BATCH, 8).double())
    (gradient,) = torch.autograd.grad((3 * logits).sum(), logits)
    assert_close(gradient, torch.full((BATCH, CLASSES), 3.0).double())


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_distributed_data_parallel(options):
    model = convert_model(small_resnet(drop_rate=0.5), FME(), FRPC(), SDropout()).train()
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options)
    images = torch.randn(4, 3, 32, 32)
    for network in (model, wrapped):
        torch.manual_seed(1)
        for _ in range(2):
            network.zero_grad()
            focal(network(images), torch.arange(4)).backward()
    assert_close(gradients(wrapped.module), gradients(model))


def test_code_that_cannot_follow_the_branches_is_an_error():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := x.exp())
            return result

    def logits():
        return perceptron(1, 0.5)(torch.randn(BATCH, 8).double())

    output = logits()
    with torch._C.DisableTorchFunctionSubclass():  # As in a C++ extension.
        unseen = output.square()
    with pytest.raises(RuntimeError, match="cannot follow its branches"):
        unseen.sum().backward()
    with pytest.raises(RuntimeError, match="saves its output"):
        Exp.apply(logits()).sum()
    with pytest.raises(RuntimeError, match="into a view"):
        torch.zeros(2).double()[0].add_(logits().sum())
    kept = SplitDropout()(torch.ones(101, requires_grad=True))
    with pytest.raises(RuntimeError, match="size differs"):
        len(kept[kept > 0])


def test_too_many_layers_are_refused():
    model = nn.Sequential(*[nn.Dropout() for _ in range(7)])
    with unchanged(model), pytest.raises(ValueError, match="limit is 6"):
        convert_model(model, SDropout(layers=["*"]))
    with pytest.raises(RuntimeError, match="more than 6 times"):
        perceptron(7, 0.5)(torch.randn(1, 8).double())


def test_rates():
    model = small_resnet()
    with unchanged(model), pytest.raises(ValueError, match=r"SDropout\(p=0.5\)"):
        convert_model(model, SDropout())
    assert "SDropout" not in describe(convert_model(model))
    assert convert_model(model, SDropout(p=0.4)).drop_rate == 0.4
    with pytest.raises(ValueError, match="is 0"):
        convert_model(model, SDropout())
    assert revert_model(model).drop_rate == 0
    assert "p=0.25" in describe(convert_model(small_sequential()))


def test_default_layers_are_the_heads():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = nn.Dropout()
            self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Conv2d(8, 8, 3))
            self.top = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))

    def split(model):
        return [
            name
            for name, module in convert_model(model, SDropout(p=0.5)).named_modules()
            if "split" in module.extra_repr()
        ]

    assert split(Net()) == ["shared", "top.1"]
    assert split(timm.create_model("test_convnext", num_classes=0)) == ["head.drop"]
    assert split(timm.create_model("densenet121")) == ["head_drop"]
    with torch.device("meta"):
        assert split(timm.create_model("vgg11")) == ["pre_logits.drop", "head.drop"]
