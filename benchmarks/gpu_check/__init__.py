"""The end-to-end GPU check behind `make gpu`."""

import os

# This process reads the steps' stores, and MLflow reads the variable on import.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
