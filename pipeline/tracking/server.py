"""The MLflow server app for `capsnet ui`, which defaults to the view for model training.

MLflow's default is the view for language models, which has no registry, and a view selected by URL
parameter lasts only until the first click.
"""

from typing import Any

from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import app as app

HEAD_WITH_DEFAULT_VIEW = b"""<head>
<script>localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"'</script>"""


def _inject_default_view(response: Any) -> Any:
    from flask import request

    if request.path == "/" and response.status_code == 200:
        response.direct_passthrough = False
        response.set_data(response.get_data().replace(b"<head>", HEAD_WITH_DEFAULT_VIEW, 1))
    return response


flask_app.after_request(_inject_default_view)
