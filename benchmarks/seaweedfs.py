"""A temporary SeaweedFS S3 server on loopback, for the benchmarks and the tests."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

from pyarrow import fs

from pipeline.environment import override_environment

BUCKET = "data"
ACCESS_KEY, SECRET_KEY = "local-access-key", "local-secret-key"
START_TIMEOUT_SECONDS = 120
UPLOAD_ATTEMPT_COUNT = 8
PORT_OPTIONS = [
    f"-{service}.port{protocol}"
    for service in ("master", "volume", "filer", "s3")
    for protocol in ("", ".grpc")
]


@contextmanager
def run_seaweedfs() -> Iterator[dict[str, str]]:
    """Run `weed` with an empty BUCKET, and yield the environment variables that select it."""
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORT_OPTIONS
        ]
        ports = dict(zip(PORT_OPTIONS, (s.getsockname()[1] for s in sockets), strict=True))
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    variables["AWS_ENDPOINT_URL_S3"] = variables["AWS_ENDPOINT_URL"]  # it takes precedence
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identities = [
        {"name": "local", "credentials": credentials, "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Write"]},  # for `upload_path`
    ]
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        Path(directory, "s3.json").write_text(json.dumps({"identities": identities}))
        arguments = [
            *("weed", "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.electionTimeout=1s"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=50", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"{option}={port}" for option, port in ports.items()),
        ]
        with subprocess.Popen(arguments, cwd=directory, stdout=log, stderr=log) as server:
            try:
                with override_environment(**variables):
                    is_ready = _wait_for_bucket(server)
                if not is_ready:
                    log.seek(0)
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read()[-4000:]}")
                yield variables
            finally:
                server.kill()


def open_filesystem() -> fs.FileSystem:
    """Return a client for the server in the environment variables."""
    return fs.FileSystem.from_uri(f"s3://{BUCKET}?allow_bucket_creation=true")[0]


def upload_path(path: Path, key: str) -> str:
    """Upload the file or directory `path` to `key` in BUCKET, and return its URI."""
    address = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")

    def upload_file(file: Path) -> None:
        target = quote(str(Path("/", BUCKET, key, file.relative_to(path))))
        for attempt in range(UPLOAD_ATTEMPT_COUNT):  # S3 clients must retry after status 500
            time.sleep(0.2 * attempt)
            with closing(HTTPConnection(address)) as connection:
                connection.request("PUT", target, file.read_bytes())  # unsigned, for speed
                response = connection.getresponse()
                if response.status == HTTPStatus.OK:
                    return
                message = response.read().decode()
        raise RuntimeError(f"Uploading {file} failed: {message}")

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(upload_file, filter(Path.is_file, [path, *path.rglob("*")])))
    return f"s3://{BUCKET}/{key}"


def _wait_for_bucket(server: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            filesystem = open_filesystem()
            filesystem.create_dir(BUCKET)
            with filesystem.open_output_stream(f"{BUCKET}/ready") as output:
                output.write(b"allocates a volume")
            return True
        except OSError:
            time.sleep(0.2)
    return False
