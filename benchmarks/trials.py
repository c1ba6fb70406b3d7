"""Time the overhead per trial: against Tune around `TorchTrainer`, and for growing sweeps.

python -m benchmarks.trials
"""

import tempfile
import time
from typing import Any

from benchmarks.commands import ResourceUsage, open_latest_journal, run_capsnet, use_temporary_home
from pipeline.cluster import session
from pipeline.process import configure_driver_process

# One step on 10 images, validation on 20, a checkpoint, a reconstruction image and an MLflow run.
MINIMAL_TRIAL = ["train.epochs=1", "data.limit=10", "data.validation=0.014", "pictures=false"]
TINY_MODEL = ["model.conv_channels=8", "model.primary_types=2", "model.decoder_hidden=[16]"]


def measure_sweep(trial_count: int, *overrides: str) -> ResourceUsage:
    """Return the seconds per trial, and the driver's peak memory.

    The time runs from the end of the second trial until all trials are synced to MLflow.
    """
    with use_temporary_home():
        settings = *MINIMAL_TRIAL, f"sweep.trials={trial_count}", *overrides
        usage = run_capsnet("sweep", "digits", *settings)
        journal = open_latest_journal()
        start_time = sorted(trial.ended or 0 for trial in journal.trials)[1]
        end_time = max(file.stat().st_mtime for file in journal.directory.glob("trial-*.json"))
    return ResourceUsage((end_time - start_time) / (trial_count - 2), usage.megabytes)


def measure_baseline_seconds(trial_count: int, worker_count: int) -> float:
    """Return the seconds per trial of Ray's documented setup, if trials only import Lightning."""
    from ray import train, tune
    from ray.train.torch import TorchTrainer

    def run_worker() -> None:
        import pytorch_lightning  # noqa: F401

        train.report({"loss": 0})

    def run_trial(config: dict[str, Any]) -> None:
        trial_id = tune.get_context().get_trial_id()
        TorchTrainer(
            run_worker,
            scaling_config=train.ScalingConfig(num_workers=worker_count),
            run_config=train.RunConfig(storage_path=config["directory"], name=trial_id),
        ).fit()
        tune.report({"end_time": time.time()})

    with session.connect_to_ray(), tempfile.TemporaryDirectory() as directory:
        results = tune.Tuner(
            tune.with_resources(run_trial, {"cpu": 0, "memory": 1}),
            param_space={"directory": directory},
            tune_config=tune.TuneConfig(num_samples=trial_count, max_concurrent_trials=1),
            run_config=tune.RunConfig(storage_path=directory, verbose=0),
        ).fit()
        end_times = sorted(result.metrics["end_time"] for result in results)
    return float(end_times[-1] - end_times[0]) / (trial_count - 1)


def main() -> None:
    configure_driver_process()
    for worker_count in 1, 2:
        baseline_seconds = measure_baseline_seconds(3, worker_count)
        settings = f"train.workers={worker_count}", "sweep.concurrency=1"
        paper_seconds = measure_sweep(12, *settings).seconds
        tiny_seconds = measure_sweep(12, *settings, *TINY_MODEL).seconds
        print(
            f"{worker_count} worker(s): TorchTrainer {baseline_seconds:.1f} s; "
            f"the paper's model {paper_seconds:.2f} s ({baseline_seconds / paper_seconds:.0f}x); "
            f"a tiny model {tiny_seconds:.2f} s ({baseline_seconds / tiny_seconds:.0f}x)"
        )
    for trial_count in 20, 200:
        seconds, megabytes = measure_sweep(trial_count, *TINY_MODEL)
        print(f"{trial_count} tiny trials: {seconds:.3f} s each, driver {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
