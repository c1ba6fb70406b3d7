"""Live training progress: a bar for a run, a leaderboard for a sweep, plain lines in a log."""

import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from pipeline.console import console, print_message, supports_live_display
from pipeline.journal.records import Trial
from pipeline.sweeps.coordinator import Coordinator
from pipeline.sweeps.duration import estimate_seconds_left
from pipeline.sweeps.formatting import format_duration, format_params
from pipeline.terminal.tables import render_leaderboard

REFRESH_SECONDS = 0.5
BAR_WIDTH = 30  # characters


@contextmanager
def display_progress(coordinator: Coordinator) -> Iterator[None]:
    """Display the progress of `coordinator` from a background thread while the block runs."""
    view = _ProgressView(coordinator)
    view.print_time_left()
    stop_requested = threading.Event()
    live = None
    if supports_live_display():
        live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def refresh_until_stopped() -> None:
        while not stop_requested.wait(REFRESH_SECONDS):
            view.print_updates()
            if live:
                live.update(view.render(), refresh=True)

    thread = threading.Thread(target=refresh_until_stopped, name="display", daemon=True)
    with live or nullcontext():
        thread.start()
        try:
            yield
        finally:
            stop_requested.set()
            thread.join()
            view.print_updates()


class _ProgressView:
    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self.journal = coordinator.journal
        self.is_sweep = self.journal.header.kind == "sweep"
        self.printed_trials = {trial.number: trial for trial in self.journal.trials}
        self.start_time = time.monotonic()
        # By trial number, the time and the epoch fraction after its first step, which may compile.
        self.speed_origins: dict[int, tuple[float, float]] = {}

    def print_time_left(self) -> None:
        """Print the remaining time of a resumed sweep or run. A new one has no measured epoch."""
        if seconds := estimate_seconds_left(self.journal, self.coordinator.epoch_fractions):
            print_message(f"{'Time left:':10} about {format_duration(seconds)}")

    def print_updates(self) -> None:
        """Print what changed in the trials since the previous call."""
        for trial in list(self.journal.trials):
            previous = self.printed_trials.get(trial.number)
            if previous is not trial:
                self.printed_trials[trial.number] = trial
                for line in self._describe_changes(previous, trial):
                    print_message(f"trial {trial.number}: {line}" if self.is_sweep else line)

    def render(self) -> RenderableType:
        return self._render_sweep() if self.is_sweep else self._render_run()

    def _describe_changes(self, previous: Trial | None, trial: Trial) -> Iterator[str]:
        if trial.cause and self.is_sweep and not (previous and previous.ended == trial.ended):
            yield trial.cause
        if self.is_sweep and supports_live_display():  # the leaderboard shows the rest
            return
        if previous is None and trial.params:
            yield format_params(trial.params)
        if trial.hardware and not self.is_sweep and not (previous and previous.hardware):
            yield f"Device:    {trial.hardware['device']}, {trial.hardware['precision']}"
        metric_names = dict.fromkeys(
            ["train/loss", "val/loss", "val/accuracy", self.coordinator.sweep.metric]
        )
        printed_epoch_count = len(previous.epochs) if previous else 0
        for epoch in trial.epochs[printed_epoch_count:]:
            metrics = epoch.metrics
            scores = [f"{name} {metrics[name]:.4f}" for name in metric_names if name in metrics]
            throughput = metrics["train/images_per_second"]
            line = f"epoch {epoch.number}  {'  '.join(scores)}  {throughput:,.0f} img/s"
            if not supports_live_display() and (time_left := self._format_time_left()):
                line += f"  {time_left} in the sweep" if self.is_sweep else f"  {time_left}"
            yield line
        printed_exploit_count = len(previous.exploits) if previous else 0
        for exploit in trial.exploits[printed_exploit_count:]:
            settings = format_params(exploit.params)
            yield f"copies the weights of trial {exploit.donor} and continues with {settings}"
        previous_outcome = previous.outcome if previous else "running"
        stays_active = trial.is_active and (previous is None or previous.is_active)
        if self.is_sweep and trial.outcome != previous_outcome and not stays_active:
            yield trial.outcome

    def _render_sweep(self) -> RenderableType:
        epoch_fractions = dict(self.coordinator.running_trials)
        total_count = self.journal.header.config.sweep.trial_count
        ended_count = self.coordinator.ended_trial_count
        status_line = Table.grid(padding=(0, 2))
        status_line.add_row(
            f"{ended_count}/{total_count} trials",
            ProgressBar(total_count, ended_count, BAR_WIDTH),
            self._format_timing(),
        )
        max_rows = max(3, console.height - 9)
        table = render_leaderboard(self.journal, console.width, epoch_fractions, max_rows)
        return Group("", table, status_line)

    def _render_run(self) -> RenderableType:
        epoch_fraction = self.coordinator.running_trials.get(0, 0)
        trials = list(self.journal.trials)
        total_epochs = self.journal.header.config.train.epochs
        completed_epochs = len(trials[0].epochs) if trials else 0
        progress = completed_epochs + epoch_fraction
        status_line = Table.grid(padding=(0, 2))
        status_line.add_row(
            f"epoch {min(completed_epochs + 1, total_epochs)}/{total_epochs}",
            ProgressBar(total_epochs, progress, BAR_WIDTH),
            self._format_timing(),
        )
        return status_line

    def _format_timing(self) -> str:
        elapsed = format_duration(time.monotonic() - self.start_time)
        return ", ".join(filter(None, [elapsed, self._format_time_left()]))

    def _format_time_left(self) -> str:
        first_epoch_seconds = self._extrapolate_first_epoch(dict(self.coordinator.running_trials))
        epoch_fractions = self.coordinator.epoch_fractions
        seconds = estimate_seconds_left(self.journal, epoch_fractions, first_epoch_seconds)
        return f"{format_duration(seconds)} left" if seconds else ""

    def _extrapolate_first_epoch(self, epoch_fractions: Mapping[int, float]) -> float | None:
        """Return the seconds per epoch from the progress so far. Valid until an epoch has ended."""
        now = time.monotonic()
        estimates = []
        for number, fraction in epoch_fractions.items():
            if fraction > 0:
                origin_time, origin_fraction = self.speed_origins.setdefault(
                    number, (now, fraction)
                )
                if fraction > origin_fraction:
                    estimates.append((now - origin_time) / (fraction - origin_fraction))
        return statistics.fmean(estimates) if estimates else None
