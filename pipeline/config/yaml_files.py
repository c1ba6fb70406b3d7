"""Read YAML config files: the shipped recipes and sweeps, and users' own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.keys import flatten, get_defaults, is_run_metadata
from pipeline.config.resolve import Layer
from pipeline.errors import InputError, format_suggestion

MAX_FILE_BYTES = 1_000_000


def list_shipped_configs() -> dict[str, Path]:
    """Return the path of each shipped recipe and sweep, by name."""
    package_directory = Path(__file__).parent
    directory = package_directory / "conf"  # in a wheel
    if not directory.is_dir():
        directory = package_directory.parents[1] / "conf"
    paths = [*directory.glob("recipes/*.yaml"), *directory.glob("sweeps/*.yaml")]
    return {path.stem: path for path in sorted(paths)}


def iter_file_layers(
    source: str, base_directory: Path, extending_paths: tuple[Path, ...] = ()
) -> Iterator[Layer]:
    """Yield the layers of the files that `source` extends, and then its own.

    Args:
        source: A shipped name, or a path relative to `base_directory`.
        base_directory: The working directory, or that of the file that extends `source`.
        extending_paths: The files that extend `source`, to detect a cycle.

    Raises:
        InputError: A file is missing, is not valid YAML, or extends itself.
    """
    shipped_paths = list_shipped_configs()
    path = shipped_paths.get(source) or (base_directory / Path(source).expanduser()).resolve()
    if not path.is_file():
        if path.suffix or "/" in source:
            raise InputError(f"There is no file {path}.")
        raise InputError(
            f"There is no recipe or sweep named {source}. "
            f"{format_suggestion(source, shipped_paths)}"
        )
    if path in extending_paths:
        raise InputError(f"{path} extends itself.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes; is it a config file?")
    try:
        with path.open("rb") as file:
            # Unresolved, so that `${oc.env:...}` cannot copy a secret into a run.
            content = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not content or not isinstance(content, dict):
        raise InputError(f"{path} must hold settings, such as `train: {{epochs: 10}}`.")
    if (parent := content.pop("extends", None)) is not None:
        yield from iter_file_layers(str(parent), path.parent, (*extending_paths, path))
    if metadata_keys := [key for key in content if is_run_metadata(str(key))]:
        literal_content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        for key in metadata_keys:
            content[key] = _restore_text(content[key], literal_content.get(key, content[key]))
    # A section whose keys are all commented out is parsed as null.
    sections = {"metric"} | {key.partition(".")[0] for key in get_defaults() if "." in key}
    values = {
        key: value for key, value in content.items() if value is not None or key not in sections
    }
    yield Layer("recipe" if source in shipped_paths else "user", flatten(values))


def _restore_text(parsed: Any, literal: Any) -> Any:
    """Return `literal`, which keeps `1.10` and `007` as written, with the nulls of `parsed`."""
    if isinstance(parsed, dict) and isinstance(literal, dict):
        return {key: _restore_text(parsed.get(key, text), text) for key, text in literal.items()}
    return None if parsed is None else literal
