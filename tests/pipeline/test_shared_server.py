"""A team's `mlflow server`: PostgreSQL, basic authentication and proxied artifacts."""

import os
import signal
import subprocess
from pathlib import Path

import forks
import pytest
import requests
from harness import (
    TINY_OVERRIDES,
    Process,
    connect_to_mlflow,
    count_completed_epochs,
    find_free_port,
    get_metric_steps,
    is_reachable,
    list_trial_runs,
    load_latest_journal,
    set_environment_variables,
    start_capsnet,
    start_mlflow,
)
from test_sweep_rules import simulate_epochs
from test_sync import create_tracked_coordinator, score_by_trial_number, sync_journal

import pipeline

INITDB = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
PASSWORD = "correct-horse-battery"
# Runs the CLI, and blocks once the third epoch's checkpoint is stored but not yet in the journal.
BLOCKING_DRIVER_CODE = """
import pathlib, threading
from pipeline.cli import main
from pipeline.sweeps.coordinator import Coordinator
handle_message = Coordinator.handle_message
def block_at_third_epoch(self, attempt, message):
    if getattr(message, "number", 0) == 3:
        pathlib.Path("blocked").touch()
        threading.Event().wait()
    return handle_message(self, attempt, message)
Coordinator.handle_message = block_at_third_epoch
main()"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("shared_server"),
    pytest.mark.skipif(INITDB is None, reason="needs PostgreSQL"),
]


@pytest.fixture(scope="module")
def database_uri(tmp_path_factory):
    directory = tmp_path_factory.mktemp("postgresql")
    port = find_free_port()
    # PostgreSQL refuses to run as root.
    prefix = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    Process(*prefix, INITDB, "--no-sync", "--auth=trust", "-U", "mlflow", directory).wait_for_exit()
    options = "-D", directory, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"
    with Process(*prefix, INITDB.with_name("postgres"), *options) as process:
        probe = [INITDB.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
        process.wait_until(lambda: subprocess.call(probe) == 0)
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
        process.popen.send_signal(signal.SIGINT)  # its children have their own sessions
        process.wait_for_exit()


@pytest.fixture(scope="module")
def server_uri(database_uri, tmp_path_factory):
    """A server on which `ada` has created the experiment, and `bob` may edit it."""
    directory = tmp_path_factory.mktemp("server")
    (directory / "auth.ini").write_text(
        f"[mlflow]\ndefault_permission = NO_PERMISSIONS\ndatabase_uri = {database_uri}\n"
        "admin_username = admin\nauth_cache_ttl_seconds = 3600\n"
    )
    environment = {
        "MLFLOW_AUTH_CONFIG_PATH": str(directory / "auth.ini"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": os.urandom(32).hex(),
    }
    port = find_free_port()
    uri = f"http://127.0.0.1:{port}"

    def post_request(user, path, **body):
        response = requests.post(f"{uri}/api/{path}", json=body, auth=(user, PASSWORD))
        assert response.ok, response.text
        return response.json()

    with start_mlflow(
        *("server", "--app-name", "basic-auth", "--workers", "1", "--port", port),
        *("--backend-store-uri", database_uri, "--artifacts-destination", directory / "artifacts"),
        env=environment,
        cwd=directory,
    ) as process:
        process.wait_until(lambda: is_reachable(f"{uri}/health"))
        for user in "ada", "bob":
            post_request("admin", "2.0/mlflow/users/create", username=user, password=PASSWORD)
        experiment = post_request("ada", "2.0/mlflow/experiments/create", name="capsnet")
        post_request(
            "ada",
            "3.0/mlflow/users/permissions/grant",
            username="bob",
            resource_type="experiment",
            resource_id=experiment["experiment_id"],
            permission="EDIT",
        )
        yield uri


@pytest.fixture
def log_in(server_uri, tmp_path):
    """Return a context manager that selects a user's credentials and own CAPSNET_HOME."""
    return lambda user, password=PASSWORD: set_environment_variables(
        CAPSNET_HOME=tmp_path / user,
        LOGNAME=user,
        MLFLOW_TRACKING_URI=server_uri,
        MLFLOW_TRACKING_USERNAME=user,
        MLFLOW_TRACKING_PASSWORD=password,
    )


def get_validation_losses():
    return [epoch.metrics["val/loss"] for epoch in load_latest_journal().trials[0].epochs]


def test_colleague_continues_a_killed_run(log_in, tmp_path):
    settings = [*TINY_OVERRIDES, "data.limit=100", "train.epochs=4", f"storage={tmp_path}/storage"]
    with log_in("ada"):
        arguments = "-c", BLOCKING_DRIVER_CODE, "train", *settings, "name=paper"
        driver = Process(*arguments, popen=forks.Fork)
    with driver:
        with log_in("ada"):
            driver.wait_until(Path("blocked").exists)
            driver.wait_until(lambda: load_latest_journal().trials[0].sent.epochs == 2)
            run_id = load_latest_journal().header.id
            first_epochs = load_latest_journal().trials[0].epochs
        with log_in("bob"):
            run = pipeline.list_runs()[0]
            assert (run.id, run.name, run.status, run.user) == (run_id, "paper", "RUNNING", "ada")
            with pytest.raises(pipeline.InputError, match=rf"ada on .*pid {driver.popen.pid}"):
                pipeline.train(run_id[:8], resume=True)

    with log_in("bob"):
        assert pipeline.list_runs()[0].status == "KILLED"
        assert pipeline.results("paper").trials[0].outcome == "interrupted"
        assert pipeline.train("paper", resume=True).run_id == run_id
        assert load_latest_journal().trials[0].epochs[:2] == first_epochs
        assert get_metric_steps(connect_to_mlflow(), run_id) == [0, 1, 2, 3]
        resumed_losses = get_validation_losses()
        uninterrupted_id = pipeline.train("digits", settings).run_id
        assert resumed_losses == get_validation_losses()

    with log_in("bob"), set_environment_variables(CAPSNET_HOME=tmp_path / "empty"):
        first, second = pipeline.compare("paper", uninterrupted_id[:8])
        assert first.mean == second.mean
        accuracy = pipeline.evaluate(run_id[:8]).metrics["test/accuracy"]
        assert pipeline.register("paper", name="m").metrics["test/accuracy"] == accuracy

    with log_in("ada"):
        assert count_completed_epochs() == 2
        assert pipeline.results().trials[0].outcome == "finished"
        assert pipeline.train(resume=True).status == "FINISHED"
        assert get_validation_losses() == resumed_losses
        assert get_metric_steps(connect_to_mlflow(), run_id) == [0, 1, 2, 3]


def test_forbidden_artifact_deletion_does_not_block_tracking(log_in, capsys):
    with log_in("bob"):
        coordinator = create_tracked_coordinator("sweep.keep=1")
        journal = coordinator.journal
        simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
        sync_journal(journal)
        simulate_epochs(coordinator, score_by_trial_number)
        coordinator.close(interrupted=False)
        sync_journal(journal)
        runs = list_trial_runs(connect_to_mlflow(), journal.header.id)
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    output = " ".join(capsys.readouterr().err.split())
    assert output.count("rejected the request to delete checkpoints/best.ckpt") == 1
    assert "403" in output and "needs MANAGE" in output and "unavailable" not in output

    with log_in("ada"):  # has MANAGE
        client = connect_to_mlflow()
        assert client.list_artifacts(runs[0].info.run_id, "checkpoints")
        sync_journal(journal)
        assert not client.list_artifacts(runs[0].info.run_id, "checkpoints")


@pytest.mark.parametrize(
    ("password", "arguments"),
    [("wrong-password", ["list"]), ("", ["evaluate", "models:/m/1"])],
)
def test_invalid_credentials_are_named_without_secrets(log_in, password, arguments):
    with log_in("bob", password), start_capsnet(*arguments) as process:
        output = process.wait_for_exit(2).out + process.err
    assert "rejected the credentials" in output and "MLFLOW_TRACKING_PASSWORD" in output
    assert "wrong-password" not in output and "Traceback" not in output
