"""The function that Tune runs for each attempt, in an actor that it reuses."""

import os
from contextlib import closing
from functools import cache
from typing import Any

from ray import tune

from pipeline.cluster.ranks import WorkerGroup
from pipeline.cluster.shared_gpu import run_in_shared_rank
from pipeline.cluster.storage_check import StorageMarker
from pipeline.training.messages import Failure


class Opaque:
    """Wraps `value`, so that Tune does not copy, flatten or print it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "opaque"

    def __deepcopy__(self, _: object) -> "Opaque":
        return self


@cache
def _get_worker_group() -> WorkerGroup:
    return WorkerGroup()


def run_attempt(config: dict[str, Opaque], datasets: dict[Any, Any], marker: StorageMarker) -> None:
    """Train one attempt, and report each of its messages to Tune.

    Args:
        config: The `attempt`, its `bundles` and, if it shares a GPU, the `registry` actor.
        datasets: The `SharedDataset` of each data source.
        marker: Lets each rank verify that it can read the checkpoint storage.

    Raises:
        RuntimeError: The attempt failed. Its `Failure` has been reported.
    """
    attempt = config["attempt"].value
    registry = config["registry"].value
    dataset = datasets[attempt.config.data.source]
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "60"  # the ranks must stop before actor reuse
    if registry is None:
        messages = _get_worker_group().run_attempt(attempt, dataset, marker)
    else:
        thread_count = int(config["bundles"].value[0]["CPU"])
        messages = run_in_shared_rank(
            registry, thread_count, _get_worker_group, attempt, dataset, marker
        )
    with closing(messages):
        for message in messages:
            tune.report({"message": Opaque(message)})  # raises SystemExit if the driver stops it
            if isinstance(message, Failure):
                # An exception makes Tune discard the actor and its peers, which may be blocked.
                raise RuntimeError(message.cause)
