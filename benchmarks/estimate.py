"""Compare the time estimate of `--dry-run` with the wall time of the same command.

python -m benchmarks.estimate ["train mnist train.epochs=1" ...]

Each command gets a new CAPSNET_HOME. Numba's cache should be warm, as it is after any training.
"""

import re
import shlex
import subprocess
import sys
import time

from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home

DEFAULT_COMMANDS = [
    "train mnist train.epochs=2 data.limit=2000 data.validation=0.02",
    "sweep quickstart sweep.trials=6 model.conv_channels=64 model.primary_types=8 pictures=false",
]


def compare_estimate(command: str) -> None:
    arguments = shlex.split(command)
    with use_temporary_home():
        start_time = time.perf_counter()
        dry_run = [sys.executable, "-m", "pipeline", *arguments, "--dry-run"]
        plan = subprocess.check_output(dry_run, text=True)
        estimate_text = plan[plan.index("Time:") :]
        print(f"{command}\n{estimate_text}dry run: {time.perf_counter() - start_time:.0f} s")
        times = re.findall(r"(\d+):(\d\d):(\d\d)", estimate_text.splitlines()[0])
        expected, low, high = (int(h) * 3600 + int(m) * 60 + int(s) for h, m, s in times)
        seconds = run_capsnet(*arguments).seconds
        epochs = [epoch for trial in open_latest_journal().trials for epoch in trial.epochs]
    print(
        f"estimate {expected} s ({low} to {high}), actual {seconds:.0f} s, "
        f"ratio {expected / seconds:.2f}; {len(epochs)} epochs took "
        f"{sum(epoch.seconds for epoch in epochs):.0f} s in total\n",
        flush=True,
    )


def main() -> None:
    for command in sys.argv[1:] or DEFAULT_COMMANDS:
        compare_estimate(command)


if __name__ == "__main__":
    main()
