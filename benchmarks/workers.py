"""Training throughput with several workers against one: python -m benchmarks.workers [RECIPE] ...

On CPUs the workers share the same cores. On GPUs each worker has its own.
"""

import argparse
import statistics

from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home


def measure_throughput(arguments: list[str], worker_count: int) -> float:
    """Return the median images per second, without the first epoch, which is a warm-up."""
    run_capsnet("train", *arguments, f"train.workers={worker_count}", "pictures=false")
    epochs = open_latest_journal().trials[0].epochs[1:]
    return statistics.median(epoch.metrics["train/images_per_second"] for epoch in epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["mnist", "data.limit=400", "data.validation=0.001", "train.epochs=4"]
    parser.add_argument("arguments", nargs="*", default=default, help="of `capsnet train`")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with use_temporary_home():
        single_throughput = measure_throughput(options.arguments, 1)
        parallel_throughput = measure_throughput(options.arguments, options.workers)
    print(
        f"1 worker: {single_throughput:,.0f} images/s; {options.workers}: "
        f"{parallel_throughput:,.0f}; {parallel_throughput / single_throughput:.2f}x"
    )


if __name__ == "__main__":
    main()
