"""The Lightning module: training, checkpoints, metrics and learning rate schedules."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer

from capsnet import CapsNet, CapsNetModule, squash
from capsnet.capsules import to_multi_hot
from capsnet.labels import predict_labels
from capsnet.module import ReplayedModule
from capsnet.objective import Batch, BatchResult, compute_metric_sums
from capsnet.optimizer_settings import OptimizerSettings
from capsnet.scores import Scores

SMALL_MODEL = {"conv_channels": 8, "primary_types": 2, "decoder_hidden": (16,)}


@pytest.mark.slow
def test_custom_trainer_checkpoint_loads_in_new_process(tmp_path):
    settings = SMALL_MODEL | {"hidden_capsules": [[6, 4]], "routing_iterations": 2}
    module = CapsNetModule((3, 20, 24), ["a", "é"], settings)
    images = torch.rand(8, 3, 20, 24)
    samples = [(image, index % 2) for index, image in enumerate(images)]
    loader = torch.utils.data.DataLoader(samples, 4)
    trainer = Trainer(max_epochs=2, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.fit(module, loader, loader)
    assert {"train/loss", "val/accuracy"} <= trainer.callback_metrics.keys()
    trainer.save_checkpoint(tmp_path / "m.ckpt")
    torch.save((images, module(images).lengths), tmp_path / "expected.pt")
    script = f"""
import torch
from capsnet import CapsNetModule
module = CapsNetModule.load_from_checkpoint("{tmp_path}/m.ckpt", "cpu", weights_only=True)
images, lengths = torch.load("{tmp_path}/expected.pt")
torch.testing.assert_close(module(images).lengths, lengths)
assert module.class_names == ["a", "é"]"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_decoder_uses_true_labels_only_in_training():
    module = CapsNetModule(model=SMALL_MODEL)
    images = torch.rand(6, 1, 28, 28)
    module.net.routed[0].resample_weight(30)

    def compute_outputs(labels):
        losses, *_, guess = module.compute_losses(Batch(images, labels))
        return losses[2].tolist(), guess.tolist()

    assert compute_outputs(torch.arange(6)) != compute_outputs(torch.arange(6).flip(0))
    module.eval()
    assert compute_outputs(torch.arange(6)) == compute_outputs(torch.arange(6).flip(0))


def test_overlapping_objects_are_decoded_separately():
    module = CapsNetModule(model=SMALL_MODEL, labels_per_image=2)
    objects = torch.rand(1, 2, 1, 28, 28)
    module.net.routed[0].resample_weight(30)
    images, labels = objects.sum(1).clamp(max=1), torch.tensor([3, 7])
    losses, *_ = module.compute_losses(
        Batch(images, to_multi_hot(labels, 10).any(0, True), objects=objects)
    )
    decoded = module.net.reconstruct(module(images).capsules.expand(2, -1, -1), labels)
    torch.testing.assert_close(losses[2, 0], 0.0005 * (decoded - objects[0]).square().sum())


def test_metrics_exclude_padding():
    """Five images on two ranks. One is misclassified, and is repeated as padding."""
    scores = Scores(2)
    truth = to_multi_hot(torch.tensor([0, 0, 0, 1, 1, 1]), 2)
    guess = to_multi_hot(torch.tensor([0, 0, 0, 1, 0, 0]), 2)
    scores.update(
        compute_metric_sums(BatchResult(torch.ones(3, 6), None, truth, guess), torch.arange(6) < 5)
    )
    result = scores.compute()
    assert (result["accuracy"], result["balanced_accuracy"], result["loss"]) == (0.8, 0.75, 1)


def test_multilabel_accuracy_ignores_score_order():
    lengths, truth = torch.zeros(2, 10), torch.zeros(2, 10, dtype=torch.bool)
    lengths[0, [7, 3]] = lengths[1, [3, 5]] = torch.tensor([0.9, 0.4])
    truth[:, [3, 7]] = True
    scores = Scores(10, several_labels=True)
    result = BatchResult(torch.zeros(3, 2), lengths, truth, predict_labels(lengths, 2))
    scores.update(compute_metric_sums(result, torch.ones(2).bool()))
    assert (scores.compute()["accuracy"], scores.compute()["label_accuracy"]) == (0.5, 0.75)


def test_learning_rate_schedules():
    assert OptimizerSettings().get_learning_rate(2, 0.054) == pytest.approx(1e-3 * 0.81)
    linear = OptimizerSettings(lr=1, schedule="linear", warmup=0.1)
    assert linear.get_learning_rate(0, 0.05) == pytest.approx(0.5)
    assert linear.get_learning_rate(5, 0.55) == pytest.approx(0.5)
    cosine = OptimizerSettings(lr=1, schedule="cosine")
    assert cosine.get_learning_rate(5, 0.5) == pytest.approx(0.5)


def test_traced_couplings_reproduce_routing_output():
    net = CapsNet(**SMALL_MODEL)
    images = torch.rand(2, 1, 28, 28)
    net.routed[0].resample_weight(300)
    couplings = net.compute_couplings(images)
    inputs = net.compute_primary_capsules(images).pose
    routed = squash(torch.einsum("bji,jiod,bid->bjo", couplings[-1], net.routed[0].weight, inputs))
    torch.testing.assert_close(routed, net(images).capsules)
    assert (
        len(couplings) == 3
        and couplings[0].allclose(torch.tensor(0.1))
        and couplings[2].max() > 0.2
    )
    assert CapsNet(kind="cnn", **SMALL_MODEL).compute_couplings(images) is None


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"stem": "deep", "routing_leak": True}, {"kind": "cnn"}])
def test_training_step_compiles_to_one_graph_without_host_sync(settings):
    """On the meta device, any operation that would synchronize with a GPU raises."""
    module = CapsNetModule(model=SMALL_MODEL | settings).to("meta")
    module.compile_training(backend="aot_eager")
    batch = torch.rand(4, 1, 28, 28, device="meta"), torch.arange(4, device="meta")
    module.training_step(batch).backward()
    assert all(weight.grad is not None for weight in module.parameters())


def test_replayed_module_rejects_gradient_accumulation():
    module = ReplayedModule(model={"conv_channels": 4, "primary_types": 1})
    data = torch.utils.data.DataLoader([(torch.rand(1, 28, 28), 0)])
    trainer = Trainer(
        accelerator="cpu", accumulate_grad_batches=2, logger=False, enable_checkpointing=False
    )
    with pytest.raises(ValueError, match="needs no gradient accumulation;"):
        trainer.fit(module, data)
