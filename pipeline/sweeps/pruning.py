"""ASHA pruning with Tune's scheduler, whose state is rebuilt from the journal on a resume."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from pipeline.config.schema import MAX_EPOCHS, Sweep
from pipeline.journal.records import Trial
from pipeline.sweeps.ranking import get_metric_sign, has_finite_loss
from pipeline.training.messages import Epoch


class Pruner:
    """Applies the ASHA settings of `sweep`, after replaying the epochs of the trials in `history`.

    Each value of `data.limit` has a separate scheduler, because its training set differs.
    """

    def __init__(self, sweep: Sweep, history: Iterable[Trial]) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self.metric = sweep.ranking_metric
        create_scheduler = partial(
            ASHAScheduler,
            time_attr="epoch",
            metric="score",
            mode="max",
            max_t=max(MAX_EPOCHS, sweep.asha_grace),
            grace_period=sweep.asha_grace,
            reduction_factor=sweep.asha_reduction,
        )
        self.schedulers: dict[int | None, Any] = defaultdict(create_scheduler)
        for trial in history:
            for epoch in filter(has_finite_loss, trial.epochs):
                self.should_prune(trial, epoch)

    def should_prune(self, trial: Trial, epoch: Epoch) -> bool:
        """Record the score of `epoch` in the scheduler, and return whether `trial` should stop."""
        scheduler = self.schedulers[trial.params.get("data.limit")]
        trial_stub = SimpleNamespace(trial_id=trial.number)  # ASHA reads no other attribute
        result = {
            "epoch": epoch.number,
            "score": get_metric_sign(self.metric) * epoch.metrics[self.metric],
        }
        scheduler.on_trial_add(None, trial_stub)
        return bool(scheduler.on_trial_result(None, trial_stub, result) == scheduler.STOP)
