"""Repairing a moved or copied store, whose database has absolute artifact locations."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

LOCATION_COLUMNS = {
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
    "experiments": "artifact_location",
}
# MLflow appends "/0" to the location of its default experiment.
LOCAL_LOCATION = re.compile(r"(?P<root>(?P<scheme>file://)?/.*/artifacts)(?P<suffix>/0)?")


def relocate_artifacts(database: Path) -> None:
    """Point the artifact locations in `database` at the `artifacts` directory beside it.

    An experiment whose artifacts were not moved with the database is left unchanged.
    """
    new_root = database.with_name("artifacts")
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        schema_query = "SELECT 1 FROM sqlite_master WHERE name = 'model_versions'"
        if not connection.execute(schema_query).fetchone():
            return
        experiments = connection.execute("SELECT experiment_id, artifact_location FROM experiments")
        for experiment_id, location in experiments.fetchall():
            match = LOCAL_LOCATION.fullmatch(location or "")
            if not match:
                continue
            old_prefix = match["root"]
            old_root = Path(unquote(urlsplit(old_prefix).path) if match["scheme"] else old_prefix)
            if old_root == new_root:
                continue
            runs = connection.execute(
                "SELECT run_uuid FROM runs WHERE experiment_id = ?", [experiment_id]
            )
            experiment_directory = f"{new_root}{match['suffix'] or ''}"
            run_directories = [Path(experiment_directory, run_id) for (run_id,) in runs]
            if run_directories and not any(directory.exists() for directory in run_directories):
                continue
            new_prefix = new_root.as_uri() if match["scheme"] else str(new_root)
            for table, column in LOCATION_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old_prefix, "new": new_prefix},
                )
