"""Run the commands in the README and docs/. Training commands run with --dry-run."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from harness import (
    EXAMPLE_PLUGIN,
    ROOT,
    TINY_OVERRIDES,
    extract_code_blocks,
    load_digit_images,
    set_environment_variables,
    write_digits,
    write_idx,
)
from tiny_backbones import save_backbone

import pipeline
from benchmarks.source_writers.dicom import write_dicom
from pipeline.cli import app
from pipeline.config.effects import is_pretrained
from pipeline.config.load import load_config

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
COMMAND_PATTERN = re.compile(r"(?:^|/|\s)(?:capsnet|python -m pipeline) (?=[a-z])(.*)")
PARSE_ONLY_COMMANDS = ("ui", "delete", "refit", "export")  # slow or destructive; tested elsewhere
DOWNLOADED_DATASETS = ("cifar10", "cifar100", "svhn", "smallnorb", "affnist")  # no local files
CLASSES = ("benign", "malignant")
pytestmark = pytest.mark.xdist_group("manual")


def extract_commands(page):
    """Return the arguments of each `capsnet` command in the shell blocks of `page`."""
    commands = []
    for line in "\n".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        code = re.sub(r"(^|\s)#.*", "", line)
        if match := COMMAND_PATTERN.search(code):
            commands.append(shlex.split(match[1].partition(" > ")[0]))
    return commands


@pytest.fixture(scope="module")
def runs(tmp_path_factory, empty_store):
    """Train two runs of the `folder` recipe, which replace every id and model in the commands."""
    directory = tmp_path_factory.mktemp("manual")
    shutil.copy(empty_store, directory)
    for name in "MNIST", "FashionMNIST", "KMNIST":
        write_idx(directory / name / "raw")
    settings = [
        *TINY_OVERRIDES,
        f"data.path={write_digits(directory / 'images', CLASSES)}",
        "train.epochs=1",
    ]
    with set_environment_variables(CAPSNET_HOME=directory):
        results = [pipeline.train("folder", [*settings, f"seed={seed}"]) for seed in (0, 1)]
    return directory, [result.run_id for result in results]


def create_input(path):
    """Create a directory, CSV file or image at `path`, from images that the runs have not seen."""
    path = Path(path)
    if path.exists():
        return
    image_directory = Path(f"{path.name}-images") if path.suffix else path
    write_digits(image_directory, CLASSES, 30, 12)
    files = sorted(image_directory.glob("*/*"))
    if path.suffix == ".csv":
        path.write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    elif path.suffix:
        shutil.copy(files[0], path)


def load_command_config(arguments):
    source = next((argument for argument in arguments if "=" not in argument), None)
    overrides = [argument for argument in arguments if "=" in argument]
    return load_config(source or "digits", overrides, sweep=True)


def use_tiny_backbone(arguments):
    """Return `arguments` with a local backbone, at the path that they name if they name one."""
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key == "model.backbone":
            shutil.copytree(save_backbone(Path.cwd(), "vit"), value, dirs_exist_ok=True)
            return arguments
    return [*arguments, f"model.backbone={save_backbone(Path.cwd(), 'vit')}"]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(extract_commands, PAGES)), ids=lambda page: page.stem)
def test_documented_commands_run_without_warnings(runs, page, monkeypatch, capsys):
    directory, run_ids = runs
    monkeypatch.setenv("CAPSNET_HOME", str(directory))
    monkeypatch.setenv("CAPSNET_DATA", str(directory))
    shutil.copytree(EXAMPLE_PLUGIN.parent, ".", dirs_exist_ok=True)
    for text in extract_code_blocks(page, "yaml"):
        if match := re.match(r"# (\S+\.yaml)\n", text):
            Path(match[1]).write_text(text)
    if page.stem == "dicom":
        images, labels = load_digit_images()
        write_dicom(Path("scans"), images[:300], labels[:300] % 2)
    executed_count = 0
    for name, *arguments in extract_commands(page):
        arguments = [
            re.sub(r"(?<==)(models:/\S+|MODEL)", run_ids[0], argument) for argument in arguments
        ]
        context = COMMANDS[name].make_context(name, list(arguments))
        params = context.params
        for argument in arguments:
            if argument.startswith("data.path="):
                create_input(argument.removeprefix("data.path="))
        for path in params.get("paths", ()):
            create_input(path)
        names_dataset = any("data.name=" in argument for argument in arguments)
        has_other_classes = name == "evaluate" and names_dataset
        needs_sweep = params.get("resume") or params.get("ensemble")
        if name in PARSE_ONLY_COMMANDS or needs_sweep or has_other_classes:
            continue
        if name != "data" and params.get("arguments") and not params.get("plugins"):
            config = load_command_config(params["arguments"])
            if config.data.name in DOWNLOADED_DATASETS:
                continue
            if is_pretrained(config):
                params["arguments"] = use_tiny_backbone(params["arguments"])
        replacements = dict.fromkeys(["model", "sweep_id", "run_id"], run_ids[0])
        replacements |= {"ids": run_ids, "dry_run": True}
        params |= {key: value for key, value in replacements.items() if key in params}
        COMMANDS[name].invoke(context)
        out, err = capsys.readouterr()
        assert out and not re.search("Note:(?!.*points of the space)", out + err), (name, arguments)
        executed_count += 1
    assert executed_count, f"Every command in {page.name} was skipped."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_documented_commands_options_and_links_exist(page):
    text = page.read_text()
    for name, argument_text in re.findall(r"`capsnet (\w+)([^`]*)`", text):
        options = {option for param in COMMANDS[name].params for option in param.opts}
        documented_options = set(re.findall(r"(?<!\S)--?[a-z][\w-]*", argument_text))
        assert documented_options <= options, (name, argument_text)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
        assert not anchor or anchor in anchors, (file, anchor)


def test_api_reference_is_current():
    render_page = runpy.run_path(str(ROOT / "docs/api_reference.py"))["render_page"]
    assert (ROOT / "docs/api.md").read_text() == render_page(), "Run: python docs/api_reference.py"
