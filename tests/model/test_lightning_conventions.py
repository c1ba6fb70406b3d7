"""`CapsNetModule` under a user's Trainer: optimizers, schedulers, run lengths and prediction."""

import math
from copy import deepcopy

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch.utils.data import DataLoader, IterableDataset

from capsnet import CapsNet, CapsNetModule, margin_loss
from capsnet.module import ReplayedModule

TINY_MODEL = {"conv_channels": 4, "primary_types": 1, "primary_stride": 12, "decoder": "none"}
IMAGES = torch.rand(8, 1, 28, 28)
SAMPLES = [(image, index % 2) for index, image in enumerate(IMAGES)]
LINEAR_SCHEDULE = {"lr": 1e-3, "schedule": "linear"}


class SampleStream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class StepRecorder(Callback):
    def __init__(self):
        self.learning_rates = []
        self.weight_decays = []
        self.progress = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])
        self.weight_decays.append(optimizer.param_groups[0]["weight_decay"])
        self.progress.append(float(module._progress))


def create_trainer(**options):
    return Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def record_steps(module, dataset=SAMPLES, **options):
    """Train `module` on four batches per epoch."""
    recorder = StepRecorder()
    create_trainer(callbacks=[recorder], **options).fit(module, DataLoader(dataset, 2))
    return recorder


class SgdModule(CapsNetModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, weight_decay=5e-4)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)]


def test_subclass_optimizer_and_scheduler_are_kept():
    module = SgdModule(model=TINY_MODEL)
    steps = record_steps(module, max_epochs=3)
    expected = [0.05 * (1 + math.cos(math.pi * epoch / 3)) for epoch in range(3)]
    assert steps.learning_rates[::4] == pytest.approx(expected)
    assert set(steps.weight_decays) == {5e-4}
    assert module.scores["train/learning_rate"] == pytest.approx(expected[-1])
    assert steps.progress == pytest.approx([(step + 0.5) / 12 for step in range(12)])


def test_subclass_can_modify_the_default_optimizer():
    class ModifiedModule(CapsNetModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.param_groups[0]["lr"] = 0.02
            return optimizer

    steps = record_steps(ModifiedModule(model=TINY_MODEL, optim={"weight_decay": 0.3}), max_steps=5)
    assert (set(steps.learning_rates), set(steps.weight_decays)) == ({0.02}, {0.3})


def test_replayed_module_rejects_a_custom_optimizer():
    class ReplayedSgdModule(SgdModule, ReplayedModule):
        pass

    with pytest.raises(ValueError, match="needs the optimizer and schedule of `optim`"):
        record_steps(ReplayedSgdModule(model=TINY_MODEL), max_epochs=1)


@pytest.mark.parametrize(
    ("dataset", "options", "step_count"),
    [
        (SAMPLES, {"max_steps": 10}, 10),
        (SAMPLES, {"max_steps": 6, "max_epochs": 50}, 6),
        (SAMPLES, {"max_steps": 50, "max_epochs": 2}, 8),
        (SAMPLES, {"max_steps": 5, "accumulate_grad_batches": 2}, 5),
        (SampleStream(), {"max_steps": 10}, 10),
    ],
)
def test_schedule_spans_the_limit_that_ends_the_run(dataset, options, step_count):
    module = CapsNetModule(model=TINY_MODEL, optim=LINEAR_SCHEDULE)
    steps = record_steps(module, dataset, **options)
    expected = [(step + 0.5) / step_count for step in range(step_count)]
    assert steps.progress == pytest.approx(expected)
    assert steps.learning_rates == pytest.approx([1e-3 * (1 - fraction) for fraction in expected])


def test_warmup_is_positive_on_a_dataset_without_length():
    module = CapsNetModule(model=TINY_MODEL, optim={"warmup": 0.5})
    assert min(record_steps(module, SampleStream(), max_epochs=2).learning_rates) > 0


def test_linear_schedule_requires_a_run_length():
    module = CapsNetModule(model=TINY_MODEL, optim=LINEAR_SCHEDULE)
    with pytest.raises(ValueError, match="Set the Trainer's max_epochs or max_steps"):
        record_steps(module, max_epochs=-1, max_time={"seconds": 30})


@pytest.mark.parametrize("dataset", [SAMPLES, IMAGES], ids=["labelled", "unlabelled"])
def test_predict_returns_the_network_output(dataset):
    module = CapsNetModule(model=TINY_MODEL)
    outputs = create_trainer().predict(module, DataLoader(dataset, 4))
    lengths = torch.cat([output.lengths for output in outputs])
    torch.testing.assert_close(lengths, module(IMAGES).lengths)


def test_given_network_is_trained_and_restored(tmp_path):
    net = CapsNet(classes=2, routing="attention", **TINY_MODEL)
    initial_lengths = net(IMAGES).lengths.detach()
    trainer = create_trainer(max_epochs=1)
    trainer.fit(CapsNetModule(net=net, classes=["cat", "dog"]), DataLoader(SAMPLES, 4))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    restored = CapsNetModule.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    assert not net(IMAGES).lengths.equal(initial_lengths)
    torch.testing.assert_close(restored.eval()(IMAGES).lengths, net.eval()(IMAGES).lengths)
    assert restored.class_names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": TINY_MODEL}, "omit `image_shape` and `model`"),
        ({"classes": 3}, "contradicts 3 classes"),
        ({"labels_per_image": None}, "labels_per_image=None"),
    ],
)
def test_arguments_that_contradict_the_network_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        CapsNetModule(net=CapsNet(**TINY_MODEL), **arguments)


@pytest.mark.parametrize("module_class", [CapsNetModule, ReplayedModule])
def test_sgd_with_step_schedule_and_clipping_matches_a_plain_loop(module_class):
    torch.manual_seed(0)
    optim = {"name": "sgd", "schedule": "step", "momentum": 0.5, "weight_decay": 0.1}
    module = module_class(classes=2, model=TINY_MODEL, optim=optim | {"clip_norm": 1e-4})
    expected = deepcopy(module.net)
    loader = DataLoader(SAMPLES, batch_size=2)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.5, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3], 0.1)
    for images, labels in loader:
        optimizer.zero_grad()
        margin_loss(expected(images).lengths, labels).backward()
        assert torch.nn.utils.clip_grad_norm_(expected.parameters(), 1e-4) > 1e-4
        optimizer.step()
        scheduler.step()
    create_trainer(max_epochs=1, limit_val_batches=0).fit(module, loader)
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
