"""Parity of three Gloo ranks with a single rank. The ranks start once and run every scenario."""

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader
from training_runs import (
    MUON_OVERRIDES,
    SMALL_MODEL_OVERRIDES,
    flatten_weights,
    make_attempt,
    read_weights,
    run_fit,
    run_on_ranks,
)

from capsnet import sharded_muon
from capsnet.module import ReplayedModule
from pipeline.training import hardware
from pipeline.training.rank_context import RankContext

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("data_parallel")]

RANK_COUNT = 3
# The first filter is a tall matrix, and no matrix's columns divide evenly among the ranks.
SHARDED_OVERRIDES = [
    *SMALL_MODEL_OVERRIDES,
    *MUON_OVERRIDES,
    "model.conv_kernel=2",
    "data.limit=101",
    "train.epochs=3",
]
SHARDED_OVERRIDES += ["optim.weight_decay=0.1", "model.primary_stride=12", "data.validation=0.02"]
CLIPPED_OVERRIDES = [*SHARDED_OVERRIDES, "optim.clip_norm=0.01", "train.epochs=1"]
# timm's BatchNorm layers include their activation function.
TIMM_OVERRIDES = ["model.kind=linear", "model.stem=pretrained", "model.feature_dropout=0"]
TIMM_OVERRIDES += ["model.backbone=test_efficientnet", "model.backbone_weights=random"]
TIMM_OVERRIDES += ["optim.name=sgd", "optim.lr=0.01", "data.limit=100", "train.epochs=1"]
PARITY_CASES = {"clipped": CLIPPED_OVERRIDES, "timm": TIMM_OVERRIDES}


def train_compiled(rank, rank_count):
    """Train without a decoder, so that the poses are unused and their matrices get no gradient.

    Only the last rank compiles. Its shard of the last batch is smaller, and so runs in eager mode.
    """
    torch.manual_seed(0)
    model = {"routing": "self", "decoder": "none", "conv_channels": 4, "primary_types": 1}
    model["primary_stride"] = 12
    # In float32, Adam would amplify the rounding of gradients that are nearly zero.
    module = ReplayedModule(model=model, optim={"lr": 0.01, "weight_decay": 0.1}).double()
    batches = []
    for size in 6, 6, 5:
        batch = (
            torch.rand(size, 1, 28, 28).double(),
            torch.arange(size),
            torch.full([size], rank_count / size, dtype=torch.float64),
        )
        batches.append([tensor.tensor_split(rank_count)[rank] for tensor in batch])
    if rank == RANK_COUNT - 1:
        module.compile_training(backend="aot_eager")
    context = RankContext(1, None, rank, rank_count)
    arguments = hardware.build_trainer_arguments(context, torch.device("cpu"))
    trainer = Trainer(**arguments, max_epochs=2, barebones=True, use_distributed_sampler=False)
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return flatten_weights(module.state_dict())


def run_scenarios(directory, rank, rank_count):
    context = RankContext(1, None, rank, rank_count)
    sharded_muon.MIN_SHARDED_VALUES = 1
    epochs = run_fit(make_attempt(directory / "uninterrupted", SHARDED_OVERRIDES), context)
    run_fit(make_attempt(directory / "resumed", SHARDED_OVERRIDES), context, last_epoch=1)
    run_fit(make_attempt(directory / "resumed", SHARDED_OVERRIDES, start_epoch=1), context)
    results = {"epochs": epochs, "compiled": train_compiled(rank, rank_count)}
    for name, overrides in PARITY_CASES.items():
        results[name] = run_fit(make_attempt(directory / name, overrides), context)
    return results


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(directory):
    return run_on_ranks(run_scenarios, directory, RANK_COUNT)


def test_compiled_ranks_match_one_rank_with_unused_weights_and_a_partial_batch(results):
    first, *others = (result["compiled"] for result in results)
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, train_compiled(0, 1), rtol=0, atol=1e-6)


def test_sharded_muon_matches_single_rank_losses(results, tmp_path):
    expected = run_fit(make_attempt(tmp_path, SHARDED_OVERRIDES), RankContext(1))
    for expected_metrics, metrics in zip(expected, results[0]["epochs"], strict=True):
        for key in "train/loss", "val/loss":
            assert metrics[key] == pytest.approx(expected_metrics[key], abs=1e-4)


@pytest.mark.parametrize("name", PARITY_CASES)
def test_ranks_match_single_rank_losses(results, name, tmp_path):
    (expected,) = run_fit(make_attempt(tmp_path, PARITY_CASES[name]), RankContext(1))
    (metrics,) = results[0][name]
    for key in "train/loss", "val/loss":
        assert metrics[key] == pytest.approx(expected[key], rel=1e-3)


def test_sharded_muon_resume_is_bit_exact(results, directory):
    uninterrupted = make_attempt(directory / "uninterrupted", SHARDED_OVERRIDES)
    resumed = make_attempt(directory / "resumed", SHARDED_OVERRIDES)
    torch.testing.assert_close(read_weights(resumed), read_weights(uninterrupted), rtol=0, atol=0)


def test_single_rank_resumes_a_sharded_muon_checkpoint(results, directory):
    attempt = make_attempt(directory / "resumed", SHARDED_OVERRIDES, start_epoch=1)
    (metrics,) = run_fit(attempt, RankContext(1), last_epoch=2)
    assert metrics["val/loss"] == pytest.approx(results[0]["epochs"][1]["val/loss"], abs=1e-4)
