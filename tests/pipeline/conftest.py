import os
import shutil

import forks
import pytest
from harness import set_environment_variables

from pipeline.commands import helper_process, isolation
from pipeline.environment import set_environment_defaults

set_environment_defaults()  # turns telemetry off before the tests import MLflow
os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # it starts extra processes
os.environ["CAPSNET_TIME_ESTIMATE"] = "0"  # it trains for seconds in each dry run

for name in "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS":
    os.environ.pop(name, None)

helper_process.subprocess = forks.FORKING_SUBPROCESS


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Start the fork server before any test has changed the environment."""
    forks.connect_to_server()


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """An empty MLflow database for tests to copy, because its migrations take seconds."""
    from pipeline.tracking import store

    directory = tmp_path_factory.mktemp("empty")
    with set_environment_variables(CAPSNET_HOME=directory):
        store.create_client()
    return directory / "mlflow.db"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A private CAPSNET_HOME, with the test's directory as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAPSNET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CAPSNET_DATA", str(tmp_path / "downloads"))
    return tmp_path / "home"


@pytest.fixture
def in_process(monkeypatch):
    """Run the Python API in the test's process instead of a helper, so that patches apply."""
    monkeypatch.setattr(isolation, "_runs_in_process", True)


@pytest.fixture
def store(home, empty_store):
    """An MLflow client for an empty store in CAPSNET_HOME."""
    from pipeline.tracking import store

    home.mkdir(exist_ok=True)
    shutil.copy(empty_store, home)
    return store.create_client()
