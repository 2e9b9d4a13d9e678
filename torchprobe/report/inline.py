"""A report's page inside a notebook."""

from html import escape
from pathlib import Path

from .views import Views


def inline_page(views: Views) -> str:
    """A frame of its own keeps the page's styles and the notebook's apart."""
    page = escape(views.html(Path.cwd()) if views.html else "")
    return f'<iframe sandbox="allow-scripts" style="width:100%;height:720px;border:0" srcdoc="{page}"></iframe>'
