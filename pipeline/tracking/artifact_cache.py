"""The adapter for MLflow's private artifact cache. No other module uses a private MLflow name.

MLflow caches artifact locations per process, keyed by run or model id alone, and has no public way
to invalidate them. A copied or moved store has the same ids, so its artifacts would be read from
and written to the original's directory.
"""

from mlflow.tracking._tracking_service.utils import _artifact_repos_cache


def clear_artifact_cache() -> None:
    """Make every `MlflowClient` in this process query artifact locations again."""
    _artifact_repos_cache.clear()
