"""A real `mlflow server`, behind a proxy that the tests use to delay and drop requests."""

import http.client
import shutil
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from harness import (
    TINY_OVERRIDES,
    count_completed_epochs,
    find_free_port,
    get_image_steps,
    get_metric_steps,
    is_reachable,
    list_trial_runs,
    load_latest_journal,
    make_mlflow_server_arguments,
    start_capsnet,
    start_mlflow,
)
from mlflow import MlflowClient
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from PIL import Image

import pipeline
from pipeline.tracking import sync

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tracking")]


@pytest.fixture(scope="module")
def server_port(tmp_path_factory, empty_store):
    directory = tmp_path_factory.mktemp("server")
    port = find_free_port()
    shutil.copy(empty_store, directory)
    with start_mlflow(*make_mlflow_server_arguments(directory, port)) as process:
        process.wait_until(lambda: is_reachable(f"http://127.0.0.1:{port}/health"))
        yield port


@pytest.fixture
def remote_client(server_port):
    return MlflowClient(f"http://127.0.0.1:{server_port}")


@pytest.fixture
def proxy(server_port, monkeypatch):
    """`drop_request` and `drop_response` take a path, and return whether to disconnect.

    `get_error_status` takes a method and a path, and returns the status to fail with, if any.
    """

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if proxy.drop_request(self.path):
                return
            if status := proxy.get_error_status(self.command, self.path):
                self.send_error(status)
                return
            upstream = http.client.HTTPConnection("127.0.0.1", server_port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
            if not proxy.drop_response(self.path):
                self.send_response(response.status)
                self.send_header("Content-Length", len(content))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.drop_request = proxy.drop_response = lambda _: False
        proxy.get_error_status = lambda method, path: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:hunter22@127.0.0.1:{proxy.server_port}"
        )
        yield proxy
        proxy.shutdown()


def test_training_does_not_block_on_slow_server(proxy, remote_client):
    """The first batch of metrics gets no response until training has finished."""

    def delay_request(path):
        time.sleep(0.2 * ("log-batch" in path))
        while "log-batch" in path and count_completed_epochs() < 4:
            time.sleep(0.05)

    proxy.drop_request = delay_request
    run_id = pipeline.train("digits", [*TINY_OVERRIDES, "train.epochs=4"]).run_id
    assert (
        get_metric_steps(remote_client, run_id)
        == get_image_steps(remote_client, run_id)
        == [0, 1, 2, 3]
    )
    image_path = next(
        file.path
        for file in remote_client.list_artifacts(run_id, "images")
        if file.path.endswith("png")
    )
    assert Image.open(remote_client.download_artifacts(run_id, image_path, ".")).width > 500


def test_sync_retry_is_idempotent(proxy, remote_client, home):
    """The server handles each request, but one response per endpoint is dropped."""
    request_counts = Counter()

    def should_drop_response(path):
        request_counts[path] += 1
        if "/runs/" in path:
            return request_counts[path] == 2
        is_first_image = "step+0" in unquote(path) and ".png" in path
        return is_first_image and request_counts[path] == 1

    proxy.drop_response = should_drop_response
    options = ["sweep.trials=2", "train.epochs=2", "sweep.scheduler=none"]
    with start_capsnet("sweep", *TINY_OVERRIDES, *options, "--json") as sweep:
        runs = list_trial_runs(remote_client, sweep.wait_for_exit().json["sweep_id"])
    assert "MLflow is unavailable" in sweep.err and "MLflow is up to date" in sweep.err
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    for run in runs:
        assert (
            get_metric_steps(remote_client, run.info.run_id)
            == get_image_steps(remote_client, run.info.run_id)
            == [0, 1]
        )
    assert "hunter22" not in sweep.err + str([run.data for run in runs])
    assert not any(b"hunter22" in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_resume_sends_updates_missed_during_server_outage(
    proxy, remote_client, monkeypatch, in_process
):
    monkeypatch.setattr(sync, "FLUSH_TIMEOUT_SECONDS", 0.5)
    proxy.drop_request = lambda _: count_completed_epochs() > 0
    with pytest.raises(
        pipeline.PipelineError, match=r"(?s)finished and is saved.*--resume"
    ) as exc_info:
        pipeline.train("digits", [*TINY_OVERRIDES, "train.epochs=3"])
    run_id = load_latest_journal().header.id
    assert (
        count_completed_epochs() == 3
        and not get_metric_steps(remote_client, run_id)
        and "hunter22" not in str(exc_info.value)
    )
    with pytest.raises(pipeline.PipelineError, match="Cannot use the MLflow store"):
        pipeline.train("digits", TINY_OVERRIDES)

    proxy.drop_request = lambda _: False
    assert pipeline.train(resume=True).run_id == run_id
    assert (
        get_metric_steps(remote_client, run_id)
        == get_image_steps(remote_client, run_id)
        == [0, 1, 2]
    )
    assert remote_client.get_run(run_id).info.status == "FINISHED"
    assert pipeline.register(name="remote").promoted
    assert pipeline.load("models:/remote@champion").classes[0] == "0"


@pytest.mark.usefixtures("in_process")
def test_register_and_download_retry_and_need_no_tags_in_search_results(
    proxy, remote_client, monkeypatch
):
    run = pipeline.train("digits", [*TINY_OVERRIDES, "train.epochs=1", "pictures=false"])
    model_tags = remote_client.get_logged_model(run.model_uri.removeprefix("models:/")).tags
    assert f"capsnet register {run.run_id} --name NAME" in model_tags["mlflow.note.content"]
    search_model_versions = MlflowClient.search_model_versions
    monkeypatch.setattr(  # returns the class that Unity Catalog's search does
        MlflowClient,
        "search_model_versions",
        lambda *arguments: [
            ModelVersionSearch(
                version.name, version.version, 0, source=version.source, run_id=version.run_id
            )
            for version in search_model_versions(*arguments)
        ],
    )
    pending_errors = {"model-versions/create": 429, "registered-models/alias": 503}

    def pop_error_status(method, path):
        endpoint = next((endpoint for endpoint in pending_errors if endpoint in path), None)
        return pending_errors.pop(endpoint, None)

    proxy.get_error_status = pop_error_status
    registration = pipeline.register(name="retried")
    assert registration.version == 1 and registration.promoted and not pending_errors
    pending_errors.update({"model-versions/get": 429, "model.ckpt": 503})
    assert pipeline.load("models:/retried/1").classes[0] == "0" and not pending_errors
