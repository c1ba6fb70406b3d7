"""Read and set environment variables, and redact the secrets that they contain."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote_plus, unquote

from platformdirs import user_cache_path

SQLITE_PREFIX = "sqlite:///"
SECRET_VARIABLE_PATTERN = re.compile("PASSWORD|SECRET|TOKEN$|_KEY$|CREDENTIAL", re.IGNORECASE)
# A password may hold any character, but digits and a slash after the colon are a port and a path.
URI_CREDENTIALS_PATTERN = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)\S*@|[^/\s]*@)")
SECRET_WORDS = r"pass|pwd|secret|token|credential|auth|sig|(?<![a-z])key|apikey|accesskey"
QUERY_SECRET_PATTERN = re.compile(rf"(?i)([?&;][\w.-]*(?:{SECRET_WORDS})[\w.-]*=)([^&;\s'\"]+)")
URI_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "AWS_ENDPOINT_URL")
HTTP_RETRY_COUNT = 4  # about 30 seconds with MLflow's exponential backoff
MIN_SECRET_LENGTH = 6  # shorter values, such as "1" or "true", are flags


def get_home_directory() -> Path:
    """Return CAPSNET_HOME, the directory for the MLflow store, journals, checkpoints and cache."""
    return Path(os.environ.get("CAPSNET_HOME") or "capsnet-runs").expanduser().resolve()


def get_download_directory() -> Path:
    """Return CAPSNET_DATA, the directory for downloaded datasets in torchvision's layout."""
    return Path(os.environ.get("CAPSNET_DATA") or user_cache_path("capsnet")).expanduser().resolve()


def get_tracking_uri() -> str:
    """Return MLFLOW_TRACKING_URI or the default SQLite URI, with an absolute SQLite path."""
    uri = (
        os.environ.get("MLFLOW_TRACKING_URI")
        or f"{SQLITE_PREFIX}{get_home_directory() / 'mlflow.db'}"
    )
    return (
        f"{SQLITE_PREFIX}{Path(uri.removeprefix(SQLITE_PREFIX)).absolute()}"
        if uri.startswith(SQLITE_PREFIX)
        else uri
    )


def get_database_path() -> Path | None:
    """Return the MLflow store's SQLite file, or None for any other kind of store."""
    uri = get_tracking_uri()
    return (
        Path(uri.removeprefix(SQLITE_PREFIX).partition("?")[0])
        if uri.startswith(SQLITE_PREFIX)
        else None
    )


def is_store_shared() -> bool:
    """Return whether the MLflow store is any other than the SQLite file in CAPSNET_HOME."""
    return get_database_path() != get_home_directory() / "mlflow.db"


def strip_credentials(text: str) -> str:
    """Remove `user:password@` from the URIs in `text`, and mask secret query parameters."""
    return QUERY_SECRET_PATTERN.sub(r"\1***", URI_CREDENTIALS_PATTERN.sub("", text))


def redact_secrets(text: str) -> str:
    """Return `text` without URI credentials and the values of secret environment variables."""
    secrets = [value for name, value in os.environ.items() if SECRET_VARIABLE_PATTERN.search(name)]
    for name in URI_VARIABLES:
        uri = os.environ.get(name, "")
        credentials = uri.partition("://")[2].rpartition("@")[0]
        password = credentials.partition(":")[2]
        query_secrets = [value for _, value in QUERY_SECRET_PATTERN.findall(uri)]
        for secret in password, *query_secrets:
            secrets += [secret, unquote(secret), quote_plus(secret)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return strip_credentials(text)


def set_environment_defaults() -> None:
    """Set defaults for the variables that Ray and MLflow read, some of them on import."""
    defaults = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
        # The sync has its own retries. An HTTP-level retry could create a run twice.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if os.environ.get("RAY_ADDRESS", "") in ("", "local"):  # a private Ray listens on loopback only
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set the environment `variables` during the block.

    Only those are restored afterwards, because other threads read the rest of the environment.
    """
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def retry_http_requests() -> Iterator[None]:
    """Make MLflow retry failed connections and statuses such as 429 and 503 during the block.

    This is also a decorator. It affects every thread, so do not use it while a sync is running.
    """
    retry_count = max(HTTP_RETRY_COUNT, int(os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES", 0)))
    with override_environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES=str(retry_count)):
        yield


def silence_libraries() -> None:
    """Disable logging and warnings, unless CAPSNET_DEBUG=1. Never use in a caller's process."""
    if not is_debug_enabled():
        logging.disable(logging.CRITICAL)
        logging.captureWarnings(True)  # MLflow overrides the warning filters


def is_debug_enabled() -> bool:
    """Return whether CAPSNET_DEBUG is 1."""
    return os.environ.get("CAPSNET_DEBUG") == "1"
