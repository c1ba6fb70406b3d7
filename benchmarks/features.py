"""Time a sweep on cached features against the same sweep with the frozen backbone in each step.

python -m benchmarks.features DIR [key=value ...]

Both are timed as complete commands from an empty cache, without pruning.
"""

import sys

from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home

SWEEP_SETTINGS = ["sweep.trials=16", "sweep.search=random", "sweep.scheduler=none"]
SWEEP_SETTINGS += ["pictures=false", "data.augment=none"]
SWEEP_SETTINGS += ["sweep.space.optim.lr={loguniform: [3e-4, 3e-3]}"]


def main() -> None:
    path, *overrides = sys.argv[1:]
    seconds = []
    for name, view_count in ("cached", 1), ("in each step", 0):
        settings = f"data.path={path}", f"train.cached_views={view_count}", *SWEEP_SETTINGS
        with use_temporary_home():
            seconds.append(run_capsnet("sweep", "photos", *settings, *overrides).seconds)
            epochs = [epoch for trial in open_latest_journal().trials for epoch in trial.epochs]
        training_seconds = sum(epoch.metrics["train/seconds"] for epoch in epochs)
        best_loss = min(epoch.metrics["val/loss"] for epoch in epochs)
        print(
            f"{name}: {seconds[-1]:.0f} s, training steps {training_seconds:.0f} s, "
            f"best loss {best_loss:.3f}"
        )
    print(f"{seconds[1] / seconds[0]:.1f}x")


if __name__ == "__main__":
    main()
