"""`fit` on a GPU: concurrent streams, an exact resume, and NCCL inside the CUDA graph."""

import pytest
import torch
from training_runs import (
    MUON_OVERRIDES,
    NOISY_ROUTING_OVERRIDES,
    flatten_weights,
    make_attempt,
    read_weights,
    run_concurrently,
    run_fit,
    run_on_ranks,
)

from pipeline.training.rank_context import RankContext

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CONTEXT = RankContext(thread_count=1, gpu_index=0, shares_gpu=True)
DEEP_OVERRIDES = [*MUON_OVERRIDES, "model.stem=deep", "train.epochs=3", "optim.schedule=linear"]
NOISY_DEEP_OVERRIDES = [
    *DEEP_OVERRIDES,
    *NOISY_ROUTING_OVERRIDES,
    "train.precision=bf16",
    "train.batch_size=15",
]
# Each rank has 25 images per batch. In the last batch, one rank has 24 ("uneven") or 0 ("empty").
DISTRIBUTED_SCENARIOS = {
    "uneven": [*DEEP_OVERRIDES, "data.limit=249", "train.batch_size=50", "optim.lr=1e-3"],
    "empty": [*DEEP_OVERRIDES, "data.limit=201", "train.batch_size=50", "optim.lr=1e-3"],
    "unused": ["model.routing=self", "model.decoder=none", "data.limit=249", "train.epochs=3"],
}


def test_weights_are_independent_of_concurrent_streams(tmp_path):
    baseline = make_attempt(tmp_path / "baseline", NOISY_DEEP_OVERRIDES)
    run_fit(baseline, CONTEXT)
    variants = [["seed=0"], ["seed=1", "train.epochs=1"], ["seed=2"], ["seed=0"]]
    attempts = [
        make_attempt(tmp_path / str(index), NOISY_DEEP_OVERRIDES + variant)
        for index, variant in enumerate(variants)
    ]
    assert [len(future.result()) for future in run_concurrently(attempts, CONTEXT)] == [3, 1, 3, 3]
    for attempt in attempts[0], attempts[3]:
        torch.testing.assert_close(read_weights(attempt), read_weights(baseline), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        NOISY_DEEP_OVERRIDES,
        ["train.epochs=3", "train.precision=bf16"],
        [*DEEP_OVERRIDES, "optim.average=0.9"],
    ],
    ids=["noisy", "paper", "averaged"],
)
def test_gpu_resume_is_bit_exact(tmp_path, settings):
    uninterrupted = make_attempt(tmp_path / "uninterrupted", settings)
    run_fit(uninterrupted, CONTEXT)
    run_fit(make_attempt(tmp_path, settings), CONTEXT, last_epoch=1)
    resumed = make_attempt(tmp_path, settings, start_epoch=1)
    run_fit(resumed, CONTEXT)
    torch.testing.assert_close(read_weights(resumed), read_weights(uninterrupted), rtol=0, atol=0)


def train_distributed(directory, rank, rank_count):
    """Return each scenario's epoch metrics and its number of CUDA graph replays."""
    context = RankContext(1, torch.cuda.current_device(), rank, rank_count)
    replay = torch.cuda.CUDAGraph.replay
    replays = []
    results = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        for name, settings in DISTRIBUTED_SCENARIOS.items():
            replays.clear()
            epochs = run_fit(make_attempt(directory / f"{name}-{rank_count}", settings), context)
            results[name] = {"epochs": epochs, "replay_count": len(replays)}
    return results


def test_two_nccl_ranks_replay_cuda_graphs_and_match_one_rank(tmp_path):
    expected = train_distributed(tmp_path, 0, 1)
    rank_0, rank_1 = run_on_ranks(train_distributed, tmp_path, 2, "nccl")
    for name, settings in DISTRIBUTED_SCENARIOS.items():
        assert rank_0[name]["replay_count"] == rank_1[name]["replay_count"] > 0, name
        for key in "train/loss", "val/loss":
            expected_loss = expected[name]["epochs"][-1][key]
            assert rank_0[name]["epochs"][-1][key] == pytest.approx(expected_loss, rel=2e-3)
        expected_weights, weights = (
            flatten_weights(read_weights(make_attempt(tmp_path / f"{name}-{rank_count}", settings)))
            for rank_count in (1, 2)
        )
        assert (weights - expected_weights).norm() / expected_weights.norm() < 0.01, name
