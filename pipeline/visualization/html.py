"""Self-contained HTML pages, rendered from the Jinja templates in `templates/`."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def render_template(template_name: str, **variables: Any) -> bytes:
    """Render `template_name` with the HTML-escaped `variables`, and return it as UTF-8."""
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template_name).render(variables).encode(errors="replace")


def encode_base64(content: bytes) -> str:
    """Return `content` as Base64 text, for embedding in a page."""
    return base64.b64encode(content).decode()
