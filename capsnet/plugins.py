"""Execute a user's plug-in files and register their parts. Imports no torch."""

import builtins
import hashlib
import linecache
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from .builtin_parts import BUILTIN_PARTS
from .parts import USER_PARTS
from .slots import Catalog, Part


class Plugin(NamedTuple):
    """The source code of one plug-in file."""

    name: str  # the module name by which later plug-ins import it
    source: str
    path: str = ""  # for tracebacks

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]


# Each executed plug-in's module and parts, by the digests of the plug-ins up to and including it.
_loaded_plugins: dict[tuple[str, ...], tuple[ModuleType, Catalog]] = {}


def activate_plugins(plugins: Sequence[Plugin]) -> Catalog:
    """Execute each of `plugins` once per process, and register and return their parts.

    Raises:
        ValueError: Two plug-ins define a part with the same slot and name.
    """
    parts: dict[tuple[str, str], Part] = {}
    modules: dict[str, ModuleType] = {}
    digests: tuple[str, ...] = ()
    for plugin in plugins:
        digests += (plugin.digest,)
        if digests not in _loaded_plugins:
            previous = dict(USER_PARTS)
            module = _execute_plugin(plugin, "_".join(digests), dict(modules))
            added = {key: part for key, part in USER_PARTS.items() if part is not previous.get(key)}
            _loaded_plugins[digests] = module, added
        modules[plugin.name], plugin_parts = _loaded_plugins[digests]
        for slot, name in plugin_parts.keys() & parts.keys():
            raise ValueError(f"two plug-ins have a {slot} named {name}")
        parts |= plugin_parts
    for _, plugin_parts in _loaded_plugins.values():  # undo replacements of built-in parts
        for key in plugin_parts.keys() & BUILTIN_PARTS.keys():
            USER_PARTS.pop(key, None)
    USER_PARTS.update(parts)
    return parts


def _execute_plugin(
    plugin: Plugin, module_suffix: str, earlier_modules: dict[str, ModuleType]
) -> ModuleType:
    def import_module(
        name: str, globals_: Any = None, locals_: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Resolve earlier plug-ins, and `capsnet` to the copy that a registered model carries."""
        if not level and name in earlier_modules:
            return earlier_modules[name]
        package, dot, submodule = name.partition(".")
        if not level and package == "capsnet":
            name = f"{__package__}{dot}{submodule}"
        return builtins.__import__(name, globals_, None, fromlist, level)

    path = plugin.path or f"{plugin.name}.py"
    module = ModuleType(f"{__package__}_plugin_{module_suffix}")
    module.__file__ = path
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_module}
    # Tracebacks then show the executed lines, even on a node that lacks the file.
    linecache.cache[path] = len(plugin.source), None, plugin.source.splitlines(True), path
    sys.modules[module.__name__] = module
    exec(compile(plugin.source, path, "exec"), vars(module))
    return module
