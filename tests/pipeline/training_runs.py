"""Helpers that call `fit` without Ray or MLflow, on one rank or with one process per rank."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, multiprocessing

from capsnet.checkpoint import deserialize_checkpoint
from pipeline.config.load import load_config
from pipeline.data.load import load_dataset
from pipeline.training.fit import fit
from pipeline.training.messages import Attempt, Epoch
from pipeline.training.storage import WEIGHTS_SUFFIX, TrialFiles, format_checkpoint_name

SMALL_MODEL_OVERRIDES = [
    "model.conv_channels=8",
    "model.primary_types=2",
    "model.decoder_hidden=[16]",
]
MUON_OVERRIDES = ["optim.name=muon", "optim.muon_routing=true"]
NOISY_ROUTING_OVERRIDES = [
    f"plugins=[{Path(__file__).with_name('noisy_routing.py')}]",
    "model.routing=noisy",
]


def make_attempt(directory, settings, start_epoch=0) -> Attempt:
    """Return an attempt on the digits that starts from the checkpoint of `start_epoch`, if any."""
    config = load_config("digits", ["train.precision=fp32", *settings])
    start = format_checkpoint_name(start_epoch) if start_epoch else None
    return Attempt(0, config, TrialFiles(str(directory), "trial"), start, config.train.epochs)


def run_fit(attempt, context, last_epoch=None):
    """Train `attempt` up to `last_epoch`, and return each epoch's metrics on rank 0."""
    epoch_metrics = []

    def record_message(message):
        if not isinstance(message, Epoch):
            return True
        epoch_metrics.append(message.metrics)
        return message.number != last_epoch

    fit(attempt, load_dataset(attempt.config.data), context, record_message)
    return epoch_metrics


def run_concurrently(attempts, context):
    """Call `run_fit` for each of `attempts` on its own thread, and return the finished futures."""
    with ThreadPoolExecutor(len(attempts)) as executor:
        return [executor.submit(run_fit, attempt, context) for attempt in attempts]


def read_weights(attempt: Attempt, epoch=None):
    """Return the stored `state_dict` of `epoch`, by default the last."""
    name = format_checkpoint_name(epoch or attempt.config.train.epochs) + WEIGHTS_SUFFIX
    return deserialize_checkpoint(attempt.files.read(name))["state_dict"]


def flatten_weights(weights):
    return torch.cat([value.detach().flatten().cpu().float() for value in weights.values()])


def run_on_ranks(function, directory, rank_count, backend="gloo"):
    """Return the result of `function(directory, rank, rank_count)` from each rank's process."""
    multiprocessing.set_forkserver_preload(["pipeline.training.fit"])
    arguments = function, directory, rank_count, backend
    multiprocessing.start_processes(_run_rank, arguments, rank_count, start_method="forkserver")
    return [torch.load(directory / f"rank-{rank}.pt") for rank in range(rank_count)]


def _run_rank(rank, function, directory, rank_count, backend):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo", CAPSNET_HOME=str(directory)
    )
    os.environ.pop("OMP_NUM_THREADS", None)  # the rank's context alone must set the thread count
    if backend == "nccl":
        if torch.cuda.device_count() < rank_count:  # NCCL allows one rank for each GPU and host
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = distributed.FileStore(str(directory / "rendezvous"), rank_count)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=rank_count, timeout=timedelta(seconds=120)
    )
    torch.save(function(directory, rank, rank_count), directory / f"rank-{rank}.pt")
    distributed.destroy_process_group()
