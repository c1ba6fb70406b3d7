"""The concurrency limit and each attempt's resources, updated as the cluster's size changes."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pipeline.cluster.resources import NodeGroup, compute_trial_resources
from pipeline.config.schema import Config
from pipeline.errors import InputError

REFRESH_INTERVAL_SECONDS = 2


class Capacity:
    """Tracks how many attempts the cluster can run concurrently.

    Args:
        boundary_configs: The configs at the boundaries of the search space.
        worker_memory_bytes: The memory of one worker's model and batch, for the largest config.
        list_node_groups: Returns the cluster's current nodes.
        has_autoscaler: Whether the cluster adds nodes on demand.

    Raises:
        InputError: A boundary config does not fit on the current nodes.
    """

    def __init__(
        self,
        boundary_configs: Sequence[Config],
        worker_memory_bytes: float,
        list_node_groups: Callable[[], list[NodeGroup]],
        has_autoscaler: bool,
    ) -> None:
        self.boundary_configs = boundary_configs
        self.worker_memory_bytes = worker_memory_bytes
        self.list_node_groups = list_node_groups
        self.has_autoscaler = has_autoscaler
        self.initial_node_groups = list_node_groups()
        self.node_groups = self.initial_node_groups
        self.schedulable_count = self._count_schedulable_trials(self.node_groups)
        self.refresh_time = time.monotonic()

    def get_concurrency_limit(self) -> int:
        """Return how many attempts may be submitted at a time.

        With an autoscaler the limit exceeds the capacity, since pending attempts trigger scaling.
        """
        if time.monotonic() - self.refresh_time > REFRESH_INTERVAL_SECONDS:
            self._refresh_node_groups()
        if not self.has_autoscaler:
            return self.schedulable_count
        return self.boundary_configs[0].sweep.concurrency or 2 * self.schedulable_count

    def build_bundles(self, config: Config) -> list[dict[str, float]]:
        """Return the placement group's bundles for an attempt with `config`, one for each rank."""
        # PBT reuses its actors across generations, so their resources must not change.
        is_pbt = config.sweep.scheduler == "pbt"
        node_groups = self.initial_node_groups if is_pbt else self.node_groups
        resources = compute_trial_resources(config, node_groups, self.worker_memory_bytes)
        bundle = {"CPU": resources.cpus_per_worker, "GPU": resources.gpus_per_worker}
        return [bundle] * resources.worker_count

    def _refresh_node_groups(self) -> None:
        node_groups = self.list_node_groups()
        self.refresh_time = time.monotonic()
        if node_groups != self.node_groups:
            with suppress(InputError):  # no trial fits now, but the lost nodes may rejoin
                self.schedulable_count = self._count_schedulable_trials(node_groups)
                self.node_groups = node_groups

    def _count_schedulable_trials(self, node_groups: list[NodeGroup]) -> int:
        return max(
            compute_trial_resources(config, node_groups, self.worker_memory_bytes).concurrency
            for config in self.boundary_configs
        )
