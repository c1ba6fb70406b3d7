"""Read and trust users' plug-ins. Only a file that the user passed to this process is executed."""

import ast
import inspect
import sys
import sysconfig
import tokenize
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, get_args

import capsnet
from capsnet.builtin_parts import BUILTIN_PARTS
from capsnet.parts import USER_PARTS
from capsnet.plugins import Plugin, activate_plugins
from capsnet.slots import Catalog
from pipeline.config.schema import Data, DataName
from pipeline.errors import InputError

BUILTIN_DATASETS: tuple[str, ...] = get_args(DataName)

_trusted_digests: set[str] = set()
_local_part_files: dict[tuple[str, str], str] = {}


class PluginState(NamedTuple):
    """What a process passes to the processes that work for it, as `trust_plugins(*state)`."""

    trusted_digests: frozenset[str]
    # By slot and name, the file of each part that the calling program itself defines.
    local_part_files: dict[tuple[str, str], str]


def read_plugins(entries: Sequence[str | Path]) -> tuple[Plugin, ...]:
    """Read, execute and trust the files or modules `entries`, in order.

    Raises:
        InputError: An entry is missing, imports a local module, or raises an exception.
    """
    plugins: list[Plugin] = []
    for entry in entries:
        path = _find_plugin_file(str(entry))
        try:
            with tokenize.open(path) as file:
                plugin = Plugin(path.stem, file.read(), str(path))
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read the plug-in {path}: {error}") from None
        if any(plugin.digest == earlier.digest for earlier in plugins):
            continue
        try:
            _check_imports(plugin, [earlier.name for earlier in plugins])
            plugins.append(plugin)
            _check_dataset_parts(activate_plugins(plugins))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The plug-in {path} failed:\n{format_plugin_error(error, [plugin])}"
            ) from None
        _trusted_digests.add(plugin.digest)
    return tuple(plugins)


def get_plugin_state() -> PluginState:
    """Return this process's trusted plug-ins, and the parts that it defines outside plug-ins."""
    local_part_files = {}
    for key, part in USER_PARTS.items():
        module_name = part.load_implementation().__module__
        if "_plugin_" not in module_name:
            file = getattr(sys.modules.get(module_name), "__file__", None) or module_name
            local_part_files[key] = str(Path(file).resolve())
    return PluginState(frozenset(_trusted_digests), local_part_files)


def trust_plugins(
    digests: Iterable[str], local_part_files: Mapping[tuple[str, str], str] | None = None
) -> None:
    """Trust `digests` in a process that works for the one to which the user passed the plug-ins."""
    _trusted_digests.update(digests)
    if local_part_files is not None:
        _local_part_files.clear()
        _local_part_files.update(local_part_files)


def reject_local_parts(settings: object, plugins: Sequence[Plugin]) -> None:
    """Raise InputError if `settings` name a part that only the calling program defines.

    Every registered metric is used, so a local metric is rejected without being named.
    """
    plugin_paths = [plugin.path for plugin in plugins]
    for (slot, name), file in _local_part_files.items():
        is_used = slot == "metric" or repr(name) in repr(settings)
        if is_used and file not in plugin_paths:
            raise InputError(
                f"The {slot} {name} is defined in this process only, where workers, later commands "
                "and registered models cannot reach it. Put it in a file (in a notebook, with "
                "%%writefile), and pass that as plugins=[FILE]."
            )


def load_catalog(plugins: Sequence[Plugin], needed_by: object = "This run") -> Catalog:
    """Return the built-in parts and those of `plugins`.

    Raises:
        InputError: The user has not passed one of `plugins`. The message starts with `needed_by`.
    """
    if untrusted := [plugin for plugin in plugins if plugin.digest not in _trusted_digests]:
        names = ", ".join(f"{plugin.name}.py (hash {plugin.digest})" for plugin in untrusted)
        options = " ".join(f"--plugin {plugin.name}.py" for plugin in plugins)
        mismatch = "The plug-in that was passed has other contents. " if _trusted_digests else ""
        raise InputError(
            f"{needed_by} needs the plug-in {names}, and code runs only when you pass it: add "
            f"{options} (from Python, plugins=[...]). {mismatch}The original file is among its "
            "MLflow run's artifacts, under plugins/."
        )
    return {**BUILTIN_PARTS, **activate_plugins(plugins)}


def format_plugin_error(error: BaseException, plugins: Sequence[Plugin]) -> str:
    """Format `error` with only those traceback frames that lie in `plugins`."""
    paths = {plugin.path for plugin in plugins}
    frames = traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([frame for frame in frames if frame.filename in paths])
    return "".join(lines + traceback.format_exception_only(error)).rstrip()


def iter_imported_modules(plugin: Plugin) -> Iterator[str]:
    """Yield the top-level modules that `plugin` imports, except the standard library and ours."""
    for node in ast.walk(ast.parse(plugin.source, plugin.path)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = ["." * node.level + (node.module or "")]
        else:
            continue
        for name in names:
            package = name if name.startswith(".") else name.partition(".")[0]
            if package not in sys.stdlib_module_names and package != "capsnet":
                yield package


def reject_patched_code() -> None:
    """Raise InputError if `capsnet` is monkey-patched, which workers and later runs would miss."""
    package_directory = str(Path(capsnet.__file__).parent)
    for owner in _iter_loaded_namespaces():
        for name, value in list(vars(owner).items()):
            code = getattr(getattr(value, "forward", value), "__code__", None)
            if not inspect.iscode(code) or name.startswith("__"):
                continue
            file = code.co_filename
            if not (file.startswith((package_directory, "<frozen")) or _is_installed(file)):
                raise InputError(
                    f"{owner.__name__}.{name} has been replaced by code from {file}, which "
                    "workers, `evaluate` and registered models would not see. Make it a part "
                    "in a file, and pass that as plugins=[FILE]; see docs/plugins.md."
                )


def _iter_loaded_namespaces() -> Iterator[Any]:
    """Yield each imported module of `capsnet`, and each class that it defines."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "capsnet":
            yield module
            for value in list(vars(module).values()):
                if isinstance(value, type) and value.__module__ == module_name:
                    yield value


def _check_imports(plugin: Plugin, earlier_names: Sequence[str]) -> None:
    """Nodes and registered models have only the plug-ins and the installed packages."""
    for name in set(iter_imported_modules(plugin)) - set(earlier_names):
        if name.startswith("."):
            is_local = True
        elif (spec := find_spec(name)) and spec.has_location:
            is_local = not _is_installed(spec.origin or "")
        else:
            is_local = Path(plugin.path).with_name(f"{name}.py").exists()
        if is_local:
            raise InputError(
                f"{plugin.path} imports {name}, which is not an installed package, so workers and "
                "registered models would lack it. List that file before it in `plugins`, and "
                "import it by its module name."
            )


def _check_dataset_parts(parts: Catalog) -> None:
    """Reject a dataset whose name or settings would be shadowed by built-in ones."""
    for (slot, name), part in parts.items():
        if slot != "dataset":
            continue
        if name in BUILTIN_DATASETS:
            raise InputError(f"There is a built-in dataset named {name}. Give yours another name.")
        for setting in sorted(part.settings.keys() & Data.model_fields.keys()):
            raise InputError(
                f"The dataset {name} has the setting {setting}, but data.{setting} is a built-in "
                "setting. Rename the parameter."
            )


def _find_plugin_file(entry: str) -> Path:
    """Return the file for `entry`, which is a path or a module name."""
    path = Path(entry).expanduser()
    if path.suffix == ".py" or not all(name.isidentifier() for name in entry.split(".")):
        if not path.is_file():
            raise InputError(f"There is no plug-in file {path.resolve()}.")
        return path.resolve()
    local_path = Path(*entry.split(".")).with_suffix(".py")
    if local_path.is_file():
        return local_path.resolve()
    try:
        spec = find_spec(entry)
    except (ImportError, ValueError):
        spec = None
    if not spec or not (spec.origin or "").endswith(".py"):
        raise InputError(f"There is no plug-in file or module {entry}.")
    return Path(str(spec.origin))


def _is_installed(file: str) -> bool:
    is_standard_library = file.startswith(sysconfig.get_path("stdlib"))
    is_site_package = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    # `pip install --target` and a cluster's environment modules install into other directories.
    metadata = (path for parent in Path(file).parents for path in parent.glob("*.dist-info"))
    return is_standard_library or is_site_package or any(metadata)
