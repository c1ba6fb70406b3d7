"""The canonical form of a data location, which is a local path or an s3:// URI."""

import re
from pathlib import Path

from pipeline.environment import strip_credentials

S3_SCHEME = "s3://"
URI_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
BUCKET_PATTERN = re.compile(r"\w[\w.-]*", re.ASCII)


def normalize_location(location: str) -> str:
    """Return an absolute path, or `s3://BUCKET/KEY` without a trailing slash.

    Raises:
        ValueError: `location` is a URI with another scheme, credentials or an invalid key.
    """
    if not (match := URI_PATTERN.fullmatch(location)):
        return str(Path(location).expanduser().resolve())
    scheme, path = match[1].lower(), match[2].rstrip("/")
    if scheme != "s3":
        raise ValueError(
            f"{scheme}:// URIs are not supported. Use a local path or s3://BUCKET/KEY, or "
            "download the data first"
        )
    if strip_credentials(location) != location:
        raise ValueError("put credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if not BUCKET_PATTERN.fullmatch(path.partition("/")[0]) or not is_normal_key(path):
        raise ValueError(
            "write s3://BUCKET/KEY without an empty, '.' or '..' component. The address of your "
            "own server belongs in AWS_ENDPOINT_URL"
        )
    return S3_SCHEME + path


def is_normal_key(key: str) -> bool:
    """Return whether `key` is a relative path without an empty, `.` or `..` component."""
    return {"", ".", ".."}.isdisjoint(key.split("/"))
