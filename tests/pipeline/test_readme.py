"""The README's quickstart and Python examples, run from a built wheel outside the repository."""

import re
import shlex
import sys

import pytest
from harness import BIN, ROOT, TINY_OVERRIDES, Process, extract_code_blocks

pytestmark = pytest.mark.slow

README = ROOT / "README.md"
# Appends settings that only shrink the model and the sweep.
WRAPPER_SCRIPT = f"""#!/bin/bash
exec SITE/bin/capsnet "$@" {shlex.join(TINY_OVERRIDES)} \\
  train.epochs=1 sweep.trials=2 pictures=true \\
  data.limit=100 model.primary_stride=12
"""


def test_readme_sweep_and_python_examples_run_from_wheel(store, tmp_path):
    site_directory = tmp_path / "site"
    wrapper = tmp_path / ".venv/bin/capsnet"
    Process(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    ).wait_for_exit()
    (wheel,) = tmp_path.glob("*.whl")
    Process(
        BIN / "pip", "install", "--no-deps", "--no-index", "--target", site_directory, wheel
    ).wait_for_exit()
    wrapper.parent.mkdir(parents=True)
    wrapper.write_text(WRAPPER_SCRIPT.replace("SITE", str(site_directory)))
    wrapper.chmod(0o755)
    # This invalid recipe in the working directory must not shadow the packaged one.
    (tmp_path / "conf/recipes").mkdir(parents=True)
    (tmp_path / "conf/recipes/digits.yaml").write_text("this is not: [ours")
    env = {
        "PYTHONPATH": str(site_directory),
        "MAKEFLAGS": "",
        "MLFLOW_TRACKING_URI": store.tracking_uri,
    }

    assert any(
        re.search("^make sweep", block, re.MULTILINE) for block in extract_code_blocks(README, "sh")
    )
    with Process("make", "-f", ROOT / "Makefile", "-o", "install", "sweep", env=env) as process:
        assert "Could not make" not in process.wait_for_exit().err
    version = store.get_model_version_by_alias("digits", "champion")
    assert "explorer.html" in [file.path for file in store.list_artifacts(version.run_id)]
    code = re.sub(
        r"models:/\w+@", "models:/digits@", "\n".join(extract_code_blocks(README, "python"))
    )
    with Process(
        "python", "-c", f"{code}\nimport pipeline; print(pipeline.__file__)", env=env
    ) as process:
        assert process.wait_for_exit().out.splitlines()[-1].startswith(str(site_directory))
