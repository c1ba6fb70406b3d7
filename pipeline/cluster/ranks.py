"""The DDP ranks of one trial, all in its placement group.

Rank 0 runs in Tune's trial actor, and each other rank in a separate actor. The actors are reused
across attempts, and create a new `torch.distributed` process group for each.
"""

import os
import socket
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline.cluster.resources import is_gpu_fraction
from pipeline.cluster.shared_dataset import SharedDataset
from pipeline.cluster.storage_check import StorageMarker
from pipeline.environment import silence_libraries
from pipeline.process import disable_malloc_trimming, import_and_freeze_gc
from pipeline.training.messages import Attempt, Failure, Heartbeat, Message, ReportFunction
from pipeline.training.rank_context import RankContext
from pipeline.training.thread import TRAINING_EXECUTOR, TrainingThread

LOOPBACK_IP = "127.0.0.1"
RESPONSE_TIMEOUT_SECONDS = 10  # for a rank to answer a ping or to stop training
HEARTBEAT_INTERVAL_SECONDS = 2
UNRESPONSIVE_TIMEOUT_SECONDS = 30  # a process that has not responded for this long counts as lost
LOST_RANK_CAUSE = "A rank or its node was lost."
UNRESPONSIVE_RANK_CAUSE = "A rank stopped responding."


@dataclass(frozen=True)
class RankLocation:
    """The node and the GPU that Ray assigned to an actor."""

    node_id: str
    ip: str
    gpu_id: str | None  # as in CUDA_VISIBLE_DEVICES


def get_actor_location() -> RankLocation:
    """Return the location of the calling actor."""
    gpu_id = next(map(str, ray.get_gpu_ids()), None)
    node_id = ray.get_runtime_context().get_node_id()
    return RankLocation(node_id, ray.util.get_node_ip_address(), gpu_id)


def build_rank_contexts(
    locations: Sequence[RankLocation], thread_count: int, shares_gpu: bool = False
) -> list[tuple[RankContext, list[str]]]:
    """Return the context and the visible GPU ids of the rank at each of `locations`.

    NCCL requires a rank to see all GPUs that its trial has on the same node.
    """
    contexts = []
    for rank, location in enumerate(locations):
        colocated = [other for other in locations if other.node_id == location.node_id]
        gpu_ids = sorted({other.gpu_id for other in colocated if other.gpu_id})
        gpu_index = gpu_ids.index(location.gpu_id) if location.gpu_id else None
        label = f"{location.ip} GPU {location.gpu_id}" if location.gpu_id else location.ip
        context = RankContext(thread_count, gpu_index, rank, len(locations), label, shares_gpu)
        contexts.append((context, gpu_ids))
    return contexts


def set_visible_gpus(gpu_ids: Sequence[str]) -> None:
    """Make `gpu_ids` visible to this process, which must not have initialized CUDA."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
    # On AMD GPUs Ray sets HIP_VISIBLE_DEVICES, which takes precedence over the CUDA variable.
    if "HIP_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpu_ids)


class Rank:
    """One rank's process. It starts importing the training code in the background on creation."""

    def __init__(self) -> None:
        silence_libraries()
        disable_malloc_trimming()
        self.fit_module_future = TRAINING_EXECUTOR.submit(
            import_and_freeze_gc, "pipeline.training.fit"
        )
        self.location = get_actor_location()

    def get_location(self) -> RankLocation:
        """Return this rank's location. The call also serves as a ping."""
        return self.location

    def configure(self, context: RankContext, gpu_ids: list[str], ip: str) -> None:
        """Store `context`, make `gpu_ids` visible, and select the network interface that has `ip`.

        Call it once, before CUDA is initialized.
        """
        self.context = context
        if gpu_ids:
            set_visible_gpus(gpu_ids)
        for interface_name, addresses in psutil.net_if_addrs().items():
            if any(address.address == ip for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface_name}")

    def train_as_peer(
        self,
        attempt: Attempt,
        shared_dataset: SharedDataset,
        marker: StorageMarker,
        rendezvous: tuple[str, int],
    ) -> Failure | None:
        """Call `train_attempt` as a rank other than 0, and return its failure, if any."""
        train = partial(self.train_attempt, attempt, shared_dataset, marker, rendezvous)
        try:
            TRAINING_EXECUTOR.submit(train, None, lambda _: True).result()
        except Exception as error:
            return Failure.from_exception(error)
        return None

    def train_attempt(
        self,
        attempt: Attempt,
        shared_dataset: SharedDataset,
        marker: StorageMarker,
        rendezvous: tuple[str, int],
        listener: socket.socket | None,
        report: ReportFunction,
    ) -> None:
        """Join the process group and train `attempt` on the calling thread.

        Args:
            attempt: What to train.
            shared_dataset: The attempt's dataset.
            marker: Verifies that this node can read the checkpoint storage.
            rendezvous: The IP address and port of rank 0's `TCPStore`.
            listener: On rank 0 of several, the socket that is bound to `rendezvous`.
            report: Receives each message, and returns whether to continue.
        """
        from torch import distributed

        marker.check_readable(self.location.ip)
        dataset = shared_dataset.load_dataset()
        fit = self.fit_module_future.result().fit
        context = self.context
        if context.rank_count == 1:
            fit(attempt, dataset, context, report)
            return
        # A rank that cannot use its GPU fails here, before another rank can block on it.
        backend = "nccl" if context.activate_device().type == "cuda" else "gloo"
        timeout = timedelta(seconds=attempt.config.train.timeout)
        store = distributed.TCPStore(
            *rendezvous,
            context.rank_count,
            is_master=listener is not None,
            timeout=timeout,
            master_listen_fd=listener.detach() if listener else None,
        )
        distributed.init_process_group(
            backend, store=store, rank=context.rank, world_size=context.rank_count, timeout=timeout
        )
        fit(attempt, dataset, context, report)
        # Not in a `finally`: that would raise secondary errors in the other ranks.
        distributed.destroy_process_group()


class WorkerGroup:
    """Rank 0, in the calling actor, and a peer actor for each other placement group bundle."""

    def __init__(self) -> None:
        placement_group = ray.util.get_current_placement_group()
        assert placement_group is not None
        bundles = placement_group.bundle_specs
        self.peers = [_start_peer(placement_group, index) for index in range(1, len(bundles))]
        self.rank_zero = Rank()
        locations = [self.rank_zero.location, *ray.get(_ping_ranks(self.peers))]
        is_single_node = len({location.node_id for location in locations}) == 1
        ips = [LOOPBACK_IP if is_single_node else location.ip for location in locations]
        thread_count = int(bundles[0]["CPU"])
        contexts = build_rank_contexts(locations, thread_count, is_gpu_fraction(bundles[0]))
        self.ip = ips[0]
        self.rank_zero.configure(*contexts[0], self.ip)
        peer_settings = zip(self.peers, contexts[1:], ips[1:], strict=True)
        ray.get([peer.configure.remote(*context, ip) for peer, context, ip in peer_settings])

    def run_attempt(
        self, attempt: Attempt, dataset: SharedDataset, marker: StorageMarker
    ) -> Generator[Message, None, None]:
        """Train `attempt` on all ranks and yield its messages. Close the generator to stop.

        A `Failure` is the last message, and the group cannot be reused after it.
        """
        listener = socket.create_server((self.ip, 0)) if self.peers else None
        rendezvous = (self.ip, listener.getsockname()[1] if listener else 0)
        arguments = attempt, dataset, marker, rendezvous
        peer_results = [peer.train_as_peer.remote(*arguments) for peer in self.peers]
        thread = TrainingThread(partial(self.rank_zero.train_attempt, *arguments, listener))
        watchdog = Watchdog(self.peers, attempt.config.train.timeout)
        try:
            for message in thread:
                failure = message if isinstance(message, Failure) else _poll_failure(peer_results)
                if failure:
                    yield self._find_root_cause(failure)
                    return
                outgoing_message = watchdog.check_liveness(message)
                if outgoing_message is not None:
                    yield outgoing_message
                if isinstance(outgoing_message, Failure):
                    return
        except GeneratorExit:
            thread.stop(RESPONSE_TIMEOUT_SECONDS)
            ray.wait(peer_results, num_returns=len(peer_results), timeout=RESPONSE_TIMEOUT_SECONDS)

    def _find_root_cause(self, failure: Failure) -> Failure:
        """Check for a dead rank, which first appears as an error in the others' collectives."""
        try:
            ray.get(_ping_ranks(self.peers), timeout=RESPONSE_TIMEOUT_SECONDS)
        except ray.exceptions.RayError as error:
            return replace(Failure.from_exception(error), cause=LOST_RANK_CAUSE, is_retryable=True)
        return failure


class Watchdog:
    """Detects unresponsive ranks and stalled training, and generates heartbeats.

    Args:
        rank_actors: The `Rank` actors to ping.
        timeout_seconds: The maximum time between two training messages.
    """

    def __init__(self, rank_actors: list[Any], timeout_seconds: float) -> None:
        self.rank_actors = rank_actors
        self.timeout_seconds = timeout_seconds
        self.pings: list[Any] = []
        self.heartbeat_time = time.monotonic()
        # Durations are counted in heartbeats, so that a suspended machine causes no timeout.
        self.unanswered_count = 0
        self.idle_count = 0

    def check_liveness(self, message: Message | None) -> Message | None:
        """Return `message`, a `Failure` after a timeout, or a `Heartbeat` if one is due."""
        if message is not None:
            self.idle_count = 0
        if time.monotonic() - self.heartbeat_time < HEARTBEAT_INTERVAL_SECONDS:
            return message
        self.heartbeat_time = time.monotonic()
        self.idle_count += 1
        self.unanswered_count += 1
        if not self._has_pending_pings():
            self.pings = _ping_ranks(self.rank_actors)
            self.unanswered_count = 0
        if self.unanswered_count * HEARTBEAT_INTERVAL_SECONDS > UNRESPONSIVE_TIMEOUT_SECONDS:
            return Failure(UNRESPONSIVE_RANK_CAUSE, "", is_retryable=True)
        if message is None and self.idle_count * HEARTBEAT_INTERVAL_SECONDS > self.timeout_seconds:
            cause = f"Training made no progress for {self.timeout_seconds:g} s (train.timeout)."
            return Failure(cause, "", is_retryable=True)
        return message or Heartbeat()

    def _has_pending_pings(self) -> bool:
        if not self.pings:
            return False
        _, pending = ray.wait(self.pings, num_returns=len(self.pings), timeout=0)
        return bool(pending)


def _start_peer(placement_group: Any, bundle_index: int) -> Any:
    bundle = placement_group.bundle_specs[bundle_index]
    actor_class = ray.remote(Rank).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        max_concurrency=2,  # to answer pings during training
        scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, bundle_index),
    )
    return actor_class.remote()


def _ping_ranks(rank_actors: list[Any]) -> list[Any]:
    """Return an object reference to each actor's location."""
    return [actor.get_location.remote() for actor in rank_actors]


def _poll_failure(peer_results: list[Any]) -> Failure | None:
    """Return the failure of a peer that has finished, without blocking."""
    if not peer_results:
        return None
    ready, _ = ray.wait(peer_results, timeout=0)
    if not ready:
        return None
    try:
        failure: Failure | None = ray.get(ready[0])
    except ray.exceptions.RayError as error:
        return Failure.from_exception(error)
    return failure
