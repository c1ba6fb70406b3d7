"""Measure a sweep's trials per hour, with one trial per GPU and with several in one process.

python -m benchmarks.shared_gpu [RECIPE] [key=value ...]

A wave is one set of concurrent trials. Timing starts after the first, which includes the startup.
"""

import argparse

from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home


def measure_trials_per_hour(arguments: list[str], concurrency: int, wave_count: int) -> float:
    """Run `wave_count` waves of `concurrency` trials per GPU, and time all but the first."""
    settings = [f"sweep.trials={concurrency * wave_count}", f"sweep.concurrency={concurrency}"]
    settings += [f"train.gpus_per_worker={1 / concurrency}", "sweep.scheduler=none"]
    run_capsnet("sweep", *arguments, *settings, "pictures=false")
    trials = open_latest_journal().trials
    if failed := [trial for trial in trials if trial.outcome != "finished"]:
        raise SystemExit(f"Trial {failed[0].number} is {failed[0].outcome}: {failed[0].details}")
    end_times = sorted(trial.ended or 0 for trial in trials)
    seconds = (sum(end_times[-concurrency:]) - sum(end_times[:concurrency])) / concurrency
    return 3600 * concurrency * (wave_count - 1) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="*", default=["mnist-best"], help="of `capsnet sweep`")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--waves", type=int, default=3, help="trials per sweep / concurrency")
    options = parser.parse_args()
    if options.waves < 2:
        parser.error(f"--waves must be at least 2, not {options.waves}")
    throughputs = []
    with use_temporary_home():
        for concurrency in options.concurrency:
            throughputs.append(
                measure_trials_per_hour(options.arguments, concurrency, options.waves)
            )
            ratio = throughputs[-1] / throughputs[0]
            print(
                f"concurrency {concurrency}: {throughputs[-1]:,.0f} trials/hour, {ratio:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
