"""The runner for a single run with one worker, which needs no Ray."""

from functools import partial

from pipeline.cluster.resources import TrialResources
from pipeline.signals import Interruption
from pipeline.sweeps.coordinator import Coordinator
from pipeline.training.rank_context import RankContext
from pipeline.training.thread import TrainingThread


def run_in_driver(
    resources: TrialResources, coordinator: Coordinator, interruption: Interruption
) -> None:
    """Train `coordinator`'s attempts in this process, until none is left or `interruption` is set.

    `resources` gives the thread count, and whether to use the first GPU.
    """
    from pipeline.training.fit import fit

    context = RankContext(
        thread_count=resources.cpus_per_worker, gpu_index=0 if resources.gpus_per_worker else None
    )
    while not interruption.requested:
        attempt = coordinator.schedule_attempt()
        if attempt is None:
            return
        dataset = coordinator.datasets[attempt.config.data.source]
        thread = TrainingThread(partial(fit, attempt, dataset, context))
        try:
            for message in thread:
                should_continue = message is None or coordinator.handle_message(attempt, message)
                if not should_continue or interruption.requested:
                    break
        finally:
            thread.stop()
