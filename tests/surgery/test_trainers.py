"""Converted models under the tools that people train with."""

import copy

import lightning
import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.data import Mixup
from timm.layers import convert_sync_batchnorm
from timm.loss import AsymmetricLossSingleLabel, BinaryCrossEntropy, JsdCrossEntropy, SoftTargetCrossEntropy
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from anyangle import SDropout, convert_model, restore_model
from support import METHODS, converted, gradients, scenes, small_resnet, train_steps

LABELS = torch.arange(4)
every_method = pytest.mark.parametrize("method", METHODS)


def backward(model, images, seed, scale=1.0):
    torch.manual_seed(seed)
    (F.cross_entropy(model(images), LABELS) * scale).backward()


def one_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    for method in METHODS:
        for finds_unused in (False, True):
            torch.manual_seed(0)
            first, batches = converted(method).train(), scenes(8).split(4)
            torch.manual_seed(1)
            # Ranks start from weights of their own, and so choose other filters. A router is calibrated alike.
            own = converted(method) if rank and method != "route" else copy.deepcopy(first)
            wrapped = nn.parallel.DistributedDataParallel(own.train(), find_unused_parameters=finds_unused)
            for seed, batch in enumerate(batches):
                backward(first, batch, seed, scale=0.5)
            for _ in range(2):
                wrapped.zero_grad()
                backward(wrapped, batches[rank], seed=rank)
            assert_close(gradients(own), gradients(first), atol=1e-5, rtol=1e-4)
    dist.destroy_process_group()


def test_two_processes_get_the_mean_of_their_gradients(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)


@every_method
@pytest.mark.parametrize("convert", [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm])
def test_sync_batchnorm_conversion(method, convert):
    model, images = converted(method), scenes(4)
    synced = convert(copy.deepcopy(model)).eval()
    assert isinstance(synced.bn1, nn.SyncBatchNorm)
    assert_close(synced(images), model(images))
    for each in (model, synced):
        backward(each.train(), images, seed=0)
    assert_close(gradients(synced), gradients(model))
    assert_close(restore_model(small_resnet(layers=(1, 1, 1, 1)), synced.state_dict())(images), synced.eval()(images))


@every_method
def test_gradients_accumulate_under_a_grad_scaler(method):
    model, batches = converted(method).train(), scenes(8).split(4)
    expected = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for seed, batch in enumerate(batches):
        twin = copy.deepcopy(model)
        backward(twin, batch, seed)
        for name, grad in gradients(twin).items():
            expected[name] -= 0.1 * grad
    scaler, optimiser = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=0.1)
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        scaler.scale(F.cross_entropy(model(batch), LABELS)).backward()
    scaler.step(optimiser)
    assert_close(dict(model.named_parameters()), expected)


AVERAGERS = {
    "timm": lambda model, decay: ModelEmaV3(model, decay),
    "torch": lambda model, decay: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True),
}


@every_method
@pytest.mark.parametrize("averager", AVERAGERS)
@pytest.mark.parametrize("decay", [0.9, 0.9999])
def test_averaged_weights_run_and_save_as_the_same_conversion(method, averager, decay):
    # At these decays, torch's blend of two equal integers rounds some of them down.
    model, images = converted(method), scenes(2)
    average = AVERAGERS[averager](model, decay)
    for _ in range(3):
        (average.update if averager == "timm" else average.update_parameters)(train_steps(model, steps=1))
    output, state = average.eval()(images), average.module.state_dict()
    added = [key for key in state if "anyangle" in key]
    assert_close([state[key] for key in added], [model.state_dict()[key] for key in added])
    assert_close(restore_model(small_resnet(layers=(1, 1, 1, 1)), state)(images), output)
    assert not torch.allclose(output, model(images))


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        torch.manual_seed(0)
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@every_method
@pytest.mark.filterwarnings("ignore:.*(workers|pytree).*")
def test_lightning_takes_the_same_steps_as_a_plain_loop(method, tmp_path):
    model, images = converted(method).train(), scenes(8)
    twin, fresh = copy.deepcopy(model), converted(method)
    loader = DataLoader(TensorDataset(images, LABELS.repeat(2)), batch_size=4)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, default_root_dir=tmp_path, **quiet
    )
    trainer.fit(Classifier(model), loader, loader)
    for batch in images.split(4):
        backward(twin, batch, seed=0, scale=0.5)
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    reopened = Classifier.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, model=fresh, weights_only=True
    )
    assert_close(reopened.model.eval()(images), twin.eval()(images), atol=1e-4, rtol=0)
    assert trainer.callback_metrics["loss"].isfinite()


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize(
    "criterion",
    [
        SoftTargetCrossEntropy(),
        BinaryCrossEntropy(target_threshold=0.2),
        AsymmetricLossSingleLabel(),
        JsdCrossEntropy(3),
    ],
    ids=lambda criterion: type(criterion).__name__,
)
def test_timms_losses_and_mixup_under_split_dropout(criterion, batch):
    model = convert_model(timm.create_model("test_convnext", num_classes=5), SDropout(0.5)).double()
    images, labels = torch.randn(6, 3, 32, 32).double(), torch.arange(6) % 5
    if isinstance(criterion, SoftTargetCrossEntropy | BinaryCrossEntropy):
        images, labels = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=5)(images, labels)
    count = max(batch, getattr(criterion, "num_splits", 1))
    images, labels = images[:count], labels[:count]
    torch.manual_seed(1)
    draws = torch.rand(count, model.num_features)
    features = model.eval().forward_head(model.forward_features(images), pre_logits=True)
    losses = [criterion(model.head.fc(2 * features * mask), labels) for mask in (draws >= 0.5, draws <= 0.5)]
    torch.manual_seed(1)
    loss, parameters = criterion(model.train()(images), labels), list(model.parameters())
    assert_close(torch.autograd.grad(loss, parameters), torch.autograd.grad(sum(losses) / 2, parameters))
