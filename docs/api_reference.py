"""Write api.md from the docstrings: python docs/api_reference.py

The source files are parsed, not imported, so signatures and field comments appear as written.
"""

import ast
import re
import textwrap
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import capsnet
import pipeline

PAGE = Path(__file__).with_name("api.md")
ROOT = PAGE.resolve().parents[1]
INTRODUCTION = """\
# Python API

`python docs/api_reference.py` generates this page from the docstrings.
[Using a model](models.md#from-python) has an example, and
[Configuration](configuration.md#settings) lists the settings that `overrides` takes, as
`key=value` strings or as a mapping.

| Section | Contents |
|---|---|
"""
DOCSTRING_SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises):\n(.*)", re.DOTALL)


class Definition(NamedTuple):
    """A function or class, and the name of the module that defines it."""

    module: str
    node: ast.FunctionDef | ast.ClassDef


def render_page() -> str:
    """Return the Markdown text of api.md."""
    pipeline_exports = _list_exports("pipeline", pipeline.__all__)
    sections = {
        "The pipeline package": ("pipeline.", pipeline_exports),
        "Result types": ("", _list_result_types(pipeline_exports)),
        "The capsnet package": ("capsnet.", _list_exports("capsnet", capsnet.__all__)),
    }
    index, blocks = INTRODUCTION, []
    for title, (prefix, definitions) in sections.items():
        links = []
        blocks.append(f"## {title}")
        if prefix == "capsnet.":
            blocks += [text for text in str(capsnet.__doc__).split("\n\n") if "Shapes" in text]
        for definition in sorted(definitions, key=lambda definition: definition.node.name.lower()):
            name = definition.node.name
            links.append(f"[`{name}`](#{(prefix + name).replace('.', '').lower()})")
            blocks += [f"### `{prefix}{name}`", *_render_definition(definition)]
        index += f"| {title} | {', '.join(links)} |\n"
    return "\n\n".join([index.rstrip(), *blocks]) + "\n"


@cache
def _parse_module(module: str) -> tuple[list[str], ast.Module]:
    path = ROOT.joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    return source.splitlines(), ast.parse(source)


def _find_definition(module: str, name: str) -> Definition | None:
    """Follow the imports of `module` to the definition of `name`, if it is in this project."""
    tree = _parse_module(module)[1]
    for node in reversed(tree.body):  # an implementation follows its overloads
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return Definition(module, node)
    package = module.rpartition(".")[0] or module
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            source = resolve_name("." * node.level + (node.module or ""), package)
            if source.partition(".")[0] in ("capsnet", "pipeline"):
                return _find_definition(source, name)
    return None


def _list_exports(package: str, names: list[str]) -> list[Definition]:
    definitions = {name: _find_definition(package, name) for name in names}
    if missing_names := [name for name, definition in definitions.items() if not definition]:
        raise LookupError(f"{package}/__init__.py does not import {missing_names}.")
    return list(filter(None, definitions.values()))


def _list_result_types(exports: list[Definition]) -> list[Definition]:
    """Return the classes that `exports` return, and recursively those of their fields and bases."""
    definitions = list(exports)
    for module, node in definitions:  # the list grows during the loop
        if isinstance(node, ast.FunctionDef):
            annotations = [node.returns] if node.returns else []
        else:
            annotations = [*node.bases, *(field.annotation for field in _list_fields(node))]
        for name in re.findall(r"\w+", " ".join(map(ast.unparse, annotations))):
            definition = _find_definition(module, name)
            if definition and definition not in definitions:
                definitions.append(definition)
    return definitions[len(exports) :]


def _list_fields(node: ast.ClassDef) -> list[ast.AnnAssign]:
    return [child for child in node.body if isinstance(child, ast.AnnAssign)]


def _render_definition(definition: Definition) -> list[str]:
    """Return the Markdown blocks of a definition: its declaration, docstring and public methods."""
    lines, node = _parse_module(definition.module)[0], definition.node
    declaration = _get_header_lines(lines, node)
    method_items = []
    if isinstance(node, ast.ClassDef):
        if fields := _list_fields(node):
            declaration += lines[fields[0].lineno - 1 : fields[-1].end_lineno]
        for method in (child for child in node.body if isinstance(child, ast.FunctionDef)):
            if method.name == "__init__":
                declaration += _get_header_lines(lines, method)
            elif not method.name.startswith("_") and ast.get_docstring(method):
                method_items.append(_render_method(method))
    code = re.sub(r'-> "(.*)"', r"-> \1", "\n".join(declaration)).removesuffix(":")
    blocks = [f"```python\n{code}\n```", *_render_docstring(ast.get_docstring(node) or "")]
    return [*blocks, "Members:", "\n".join(method_items)] if method_items else blocks


def _get_header_lines(lines: list[str], node: ast.FunctionDef | ast.ClassDef) -> list[str]:
    """Return the source `lines` of `node` from its keyword to the colon before its body."""
    header = lines[node.lineno - 1 : node.body[0].lineno - 1]
    return [line for line in header if line.strip() and not line.lstrip().startswith("#")]


def _render_method(node: ast.FunctionDef) -> str:
    """Return a list item with a method's parameters, or a property's name, and its docstring."""
    parameters = ", ".join(argument.arg for argument in node.args.args[1:] + node.args.kwonlyargs)
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    name = node.name if is_property else f"{node.name}({parameters})"
    text = "\n\n".join(_render_docstring(ast.get_docstring(node) or ""))
    return f"- `{name}`: {textwrap.indent(text, '  ').lstrip()}"


def _render_docstring(docstring: str) -> list[str]:
    """Convert a Google-style `docstring` to Markdown blocks."""
    blocks = []
    for paragraph in filter(None, docstring.split("\n\n")):
        if not (section := DOCSTRING_SECTION.fullmatch(paragraph)):
            blocks.append(paragraph)
            continue
        title, body = section.groups()
        if title in ("Returns", "Yields"):
            blocks.append(f"{title}: {' '.join(body.split())}")
            continue
        entries = re.split(r"\n(?=\S)", textwrap.dedent(body).strip())
        items = [re.sub(r"^(.*?):", r"- `\1`:", " ".join(entry.split())) for entry in entries]
        blocks += [f"{title}:", "\n".join(items)]
    return blocks


if __name__ == "__main__":
    PAGE.write_text(render_page())
