"""Serving the MLflow UI. It listens only on loopback, since it has no authentication."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from importlib.metadata import entry_points

from pipeline.console import print_message, show_spinner
from pipeline.environment import (
    get_database_path,
    get_home_directory,
    get_tracking_uri,
    redact_secrets,
)
from pipeline.errors import InputError, PipelineError
from pipeline.journal.store import Journal, find_journal_directory
from pipeline.signals import Interruption
from pipeline.tracking.pages import WORKFLOW_QUERY, get_runs_page
from pipeline.tracking.relocation import relocate_artifacts

HOST = "127.0.0.1"


def serve_ui(port: int) -> None:
    """Serve the MLflow UI on `port` until a signal arrives.

    Raises:
        InputError: `port` is unavailable.
        PipelineError: The store cannot be opened, or the server exits by itself.
    """
    uri = get_tracking_uri()
    if uri.startswith(("http://", "https://")):
        print_message(f"MLFLOW_TRACKING_URI is a server that already serves the UI: {uri}")
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Try --port.") from None
    database_path = get_database_path()
    if not database_path or not database_path.exists():
        with show_spinner("Opening the MLflow store"):
            from pipeline.tracking import store

            store.create_client()  # creates the database, or checks the credentials
    else:
        relocate_artifacts(database_path)
    url = f"http://{HOST}:{port}"
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    command += ["--host", HOST, "--port", str(port)]
    if entry_points(group="mlflow.app", name="capsnet"):  # absent if the project is not installed
        command += ["--app-name", "capsnet"]
    store_directory = database_path.parent if database_path else get_home_directory()
    command += ["--artifacts-destination", str(store_directory / "artifacts")]
    # The URI may contain a password, and command-line arguments are visible to every user.
    environment = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Interruption() as interruption, tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
        try:
            with show_spinner("Starting the MLflow UI"):
                while server.poll() is None and not interruption.requested and not _is_healthy(url):
                    time.sleep(0.1)
            if server.poll() is None:
                print_message(f"The MLflow UI is at {url}/{_get_start_page()}  (Ctrl-C stops it)")
            while server.poll() is None and not interruption.requested:
                time.sleep(0.1)
        finally:
            server.terminate()
            server.wait()
        if not interruption.requested:
            log.seek(0)
            raise PipelineError(f"The MLflow server stopped:\n{redact_secrets(log.read()[-2000:])}")


def _get_start_page() -> str:
    """Return the URL fragment of the latest runs. MLflow's home page is for language models."""
    directory = find_journal_directory()
    return (
        get_runs_page(Journal.open(directory).header)
        if directory
        else f"#/experiments?{WORKFLOW_QUERY}"
    )


def _is_healthy(url: str) -> bool:
    try:
        proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        proxyless_opener.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
