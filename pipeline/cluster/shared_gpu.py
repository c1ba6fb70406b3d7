"""Trials with a fraction of one GPU train in one process: separate ones would be time-sliced.

Tune's trial actor still holds the reservation and relays the messages. It trains by itself only
after a failure in the shared process: a CUDA error or a crash there also hits the other trials, so
each affected trial is rerun in a separate process, which shows whether it caused the failure.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.ranks import (
    LOOPBACK_IP,
    RESPONSE_TIMEOUT_SECONDS,
    Rank,
    RankLocation,
    Watchdog,
    WorkerGroup,
    build_rank_contexts,
    get_actor_location,
)
from pipeline.cluster.shared_dataset import SharedDataset
from pipeline.cluster.storage_check import StorageMarker
from pipeline.training.messages import Attempt, Epoch, Failure, Message
from pipeline.training.storage import format_checkpoint_name
from pipeline.training.thread import POLL_INTERVAL_SECONDS, TrainingThread

MAX_CONCURRENT_ATTEMPTS = 32  # the size of PyTorch's CUDA stream pool


class SharedRank(Rank):
    """The actor that trains the attempts of one GPU, each on a separate thread."""

    def __init__(self, location: RankLocation, thread_count: int) -> None:
        super().__init__()
        self.location = location
        ((context, gpu_ids),) = build_rank_contexts([location], thread_count, shares_gpu=True)
        self.configure(context, gpu_ids, LOOPBACK_IP)
        self.executor = ThreadPoolExecutor(MAX_CONCURRENT_ATTEMPTS, "training")
        self.attempts: dict[int, tuple[TrainingThread, Iterator[Message | None]]] = {}  # by trial

    def start_attempt(
        self, attempt: Attempt, dataset: SharedDataset, marker: StorageMarker
    ) -> None:
        # An earlier attempt is still running if the trial's previous actor was killed.
        self.stop_attempt(attempt.trial_number)
        train = partial(self.train_attempt, attempt, dataset, marker, (LOOPBACK_IP, 0), None)
        thread = TrainingThread(train, self.executor)
        self.attempts[attempt.trial_number] = thread, iter(thread)

    def poll_message(self, trial_number: int) -> Message | None:
        """Return the next message of trial `trial_number`, or None if there is none yet."""
        _, messages = self.attempts[trial_number]
        failure = Failure("The attempt ended before the driver stopped it.", "", is_retryable=True)
        return next(messages, failure)

    def stop_attempt(self, trial_number: int) -> None:
        thread, _ = self.attempts.pop(trial_number, (None, None))
        if thread is not None:
            thread.stop(RESPONSE_TIMEOUT_SECONDS)


class SharedRankRegistry:
    """The actor that owns each GPU's `SharedRank`, which outlives the trial that started it."""

    def __init__(self) -> None:
        self.ranks: dict[tuple[RankLocation, int], Any] = {}

    def get_rank(self, location: RankLocation, thread_count: int) -> Any:
        if (location, thread_count) not in self.ranks:
            options = _get_actor_options(location.node_id) | {
                "max_concurrency": 2 * MAX_CONCURRENT_ATTEMPTS
            }
            actor_class = ray.remote(SharedRank).options(**options)
            self.ranks[location, thread_count] = actor_class.remote(location, thread_count)
        return self.ranks[location, thread_count]

    def retire_rank(self, rank: Any) -> None:
        """Assign no more attempts to `rank`. Ray stops it when its last handle is dropped."""
        self.ranks = {key: other for key, other in self.ranks.items() if other != rank}


def _get_actor_options(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, False)}


def start_registry() -> Any:
    """Start a `SharedRankRegistry` on the driver's node. Killing it also kills its ranks."""
    options = _get_actor_options(ray.get_runtime_context().get_node_id())
    return ray.remote(SharedRankRegistry).options(**options).remote()


def run_in_shared_rank(
    registry: Any,
    thread_count: int,
    get_fallback: Callable[[], WorkerGroup],
    attempt: Attempt,
    dataset: SharedDataset,
    marker: StorageMarker,
) -> Generator[Message, None, None]:
    """Train `attempt` in its GPU's shared process, and yield messages as `WorkerGroup` does.

    `registry` supplies the `SharedRank` with `thread_count` threads. After a failure there, the
    attempt resumes from its last epoch in the worker group that `get_fallback` returns.
    """
    rank = ray.get(registry.get_rank.remote(get_actor_location(), thread_count))
    with (
        suppress(ray.exceptions.RayError),
        closing(_relay_messages(rank, attempt, dataset, marker)) as messages,
    ):
        for message in messages:
            yield message
            if isinstance(message, Epoch):  # the driver has recorded it in the journal
                attempt = replace(attempt, start_checkpoint=format_checkpoint_name(message.number))
    ray.get(registry.retire_rank.remote(rank))
    del rank
    yield from get_fallback().run_attempt(attempt, dataset, marker)


def _relay_messages(
    rank: Any, attempt: Attempt, dataset: SharedDataset, marker: StorageMarker
) -> Generator[Message, None, None]:
    """Yield the messages of `attempt` from `rank`. Return at a failure, without yielding it."""
    ray.get(rank.start_attempt.remote(attempt, dataset, marker))
    watchdog = Watchdog([rank], attempt.config.train.timeout)
    pending_poll = None
    try:
        while True:
            if pending_poll is None:
                pending_poll = rank.poll_message.remote(attempt.trial_number)
            message = None
            with suppress(ray.exceptions.GetTimeoutError):
                message = ray.get(pending_poll, timeout=10 * POLL_INTERVAL_SECONDS)
                pending_poll = None
            if isinstance(message, Failure):
                return
            message = watchdog.check_liveness(message)
            if isinstance(message, Failure):  # frozen, or an attempt never releases the host lock
                ray.kill(rank)
                return
            if message is not None:
                yield message
    finally:
        ray.wait([rank.stop_attempt.remote(attempt.trial_number)], timeout=RESPONSE_TIMEOUT_SECONDS)
