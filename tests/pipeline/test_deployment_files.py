"""The files in conf/cluster/, as far as they can be tested without Docker, Kubernetes or Slurm."""

import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import jsonschema
import pytest
import yaml
from harness import ROOT, Process

import pipeline
from pipeline.config.load import load_config
from pipeline.config.yaml_files import list_shipped_configs

DOCKERFILE = (ROOT / "conf/cluster/Dockerfile").read_text()
# KubeRay's ray-operator/config/crd/bases/ray.io_rayjobs.yaml
CRD_PATH = os.environ.get("KUBERAY_RAYJOB_CRD") and Path(os.environ["KUBERAY_RAYJOB_CRD"]).resolve()


@pytest.fixture
def manifest():
    return yaml.safe_load((ROOT / "conf/cluster/rayjob.yaml").read_text())


def forbid_unknown_fields(schema):
    """Make each object in `schema` that lists its properties reject all others, in place."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    children = [*schema.get("properties", {}).values()]
    children += [schema.get("items"), schema.get("additionalProperties")]
    for child in children:
        if isinstance(child, dict):
            forbid_unknown_fields(child)


@pytest.mark.skipif(not CRD_PATH, reason="needs KubeRay's CRD file in KUBERAY_RAYJOB_CRD")
def test_manifest_matches_the_kuberay_schema(manifest):
    crd = yaml.load(CRD_PATH.read_bytes(), yaml.CSafeLoader)["spec"]
    assert manifest["kind"] == crd["names"]["kind"]
    versions = {f"{crd['group']}/{version['name']}": version for version in crd["versions"]}
    schema = versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]
    forbid_unknown_fields(schema)
    validator = jsonschema.Draft4Validator(schema)
    assert [error.message for error in validator.iter_errors(manifest)] == []

    (worker_group,) = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = worker_group["template"]["spec"]["containers"]
    container["envForm"] = container.pop("envFrom")
    (error,) = validator.iter_errors(manifest)
    assert "envForm" in error.message


def test_pinned_versions_match_the_constraints(manifest):
    constraints = (ROOT / "constraints.txt").read_text().split()
    assert f"ray=={manifest['spec']['rayClusterSpec']['rayVersion']}" in constraints
    python_version = yaml.safe_load((ROOT / "python_env.yaml").read_text())["python"]
    assert f"\nFROM python:{python_version}-" in DOCKERFILE
    (packages,) = re.findall(r"pip install .*--constraint constraints\.txt \. (.*)", DOCKERFILE)
    assert set(packages.split()) <= {constraint.partition("==")[0] for constraint in constraints}


def test_manifest_runs_a_valid_sweep_with_a_persistent_home(manifest):
    program, command, source, *overrides = shlex.split(manifest["spec"]["entrypoint"])
    assert (program, command) == ("capsnet", "sweep")
    assert load_config(source, overrides, sweep=True).storage.startswith("s3://")
    pod = manifest["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    (mount,) = container["volumeMounts"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert Path(variables["CAPSNET_HOME"]).is_relative_to(mount["mountPath"])
    assert mount["name"] == volume["name"] and "persistentVolumeClaim" in volume


def test_manifest_is_not_listed_as_a_recipe():
    assert {path.parent.name for path in list_shipped_configs().values()} == {"recipes", "sweeps"}


@pytest.mark.slow
def test_wheel_builds_from_the_docker_build_context(tmp_path):
    included_paths = re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copy_arguments = re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE)
    assert {Path(path).parts[0] for path in included_paths} == set(" ".join(copy_arguments).split())
    for path in included_paths:
        if (ROOT / path).is_dir():
            shutil.copytree(ROOT / path, path, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / path, path)
    Process(sys.executable, "-m", "hatchling", "build", "-t", "wheel").wait_for_exit()
    (wheel,) = tmp_path.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"capsnet/__init__.py", "pipeline/visualization/templates/report.html"} <= set(names)
    config_names = {Path(name).stem for name in names if name.startswith("pipeline/config/conf/")}
    assert config_names == set(list_shipped_configs())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resume", "expected_overrides"),
    [(False, ['train.device="cpu"']), (True, ["sweep.trials=9", 'train.device="cpu"'])],
)
def test_sweep_id_file_selects_the_sweep_to_resume(
    in_process, monkeypatch, resume, expected_overrides
):
    """With `resume` and no id, a restarted job would otherwise continue the latest sweep."""
    Path("sweep-id").write_text("0123456789abcdef")
    monkeypatch.setenv("CAPSNET_SWEEP_ID_FILE", "sweep-id")
    resume_run = Mock(side_effect=pipeline.InputError("stub"))
    monkeypatch.setattr("pipeline.commands.launch.resume_run", resume_run)
    with pytest.raises(pipeline.InputError, match="stub"):
        pipeline.sweep(None, ["sweep.trials=9"], resume=resume, register="m", device="cpu")
    resume_run.assert_called_once_with("sweep", "0123456789abcdef", expected_overrides, "m")
