"""Time commands on tiny inputs, which is nearly all startup and shutdown, against another checkout.

python -m benchmarks.start CHECKOUT [--commands sweep predict ...]
"""

import argparse
import compileall
import statistics
from pathlib import Path

from PIL import Image

from benchmarks.commands import run_capsnet, use_temporary_home
from pipeline.environment import override_environment

SETTINGS = ["train.epochs=1", "data.limit=100", "pictures=false"]
SETTINGS += ["model.conv_channels=8", "model.primary_types=2", "model.decoder_hidden=[16]"]
COMMANDS = {
    "evaluate": ["evaluate", "models:/tiny@champion"],
    "predict": ["predict", "models:/tiny@champion", "{directory}/image.png"],
    "register": ["register", "--name", "tiny"],
    "dry-run": ["sweep", "--dry-run", "sweep.trials=2", *SETTINGS],
    "sweep": ["sweep", "sweep.trials=2", *SETTINGS],
}


def time_command(checkout: Path, home: Path, arguments: list[str]) -> float:
    """Return the seconds that `capsnet` of `checkout` takes with CAPSNET_HOME=`home`."""
    with override_environment(PYTHONSAFEPATH="1", PYTHONPATH=str(checkout), CAPSNET_HOME=str(home)):
        return run_capsnet(*(item.format(directory=home) for item in arguments)).seconds


def prepare_home(checkout: Path, home: Path) -> None:
    """Warm the caches of `checkout`, and create a store with a registered model in `home`."""
    for package in "capsnet", "pipeline":
        compileall.compile_dir(checkout / package, quiet=1)
    if not (home / "image.png").exists():
        time_command(checkout, home, ["train", *SETTINGS])
        time_command(checkout, home, COMMANDS["register"])
        Image.new("L", (28, 28)).save(home / "image.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="keeps the two stores for another run")
    options = parser.parse_args()
    checkouts = {"baseline": options.checkout.resolve(), "ours": Path(__file__).parents[1]}
    with use_temporary_home() as temp_directory:
        directory = (options.directory or temp_directory).resolve()
        targets = [(checkout, directory / name) for name, checkout in checkouts.items()]
        for target in targets:
            prepare_home(*target)
        for command in options.commands:
            rounds = [
                [time_command(*target, COMMANDS[command]) for target in targets]
                for _ in range(options.rounds)
            ]
            baseline_seconds, our_seconds = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{command}: {our_seconds:.1f} s against {baseline_seconds:.1f} s, "
                f"{our_seconds / baseline_seconds:.2f} of the time",
                flush=True,
            )


if __name__ == "__main__":
    main()
