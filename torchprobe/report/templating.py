"""One self-contained HTML file from a template."""

from functools import cache

import jinja2

from torchprobe.common import units


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchprobe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=units.format_bytes,
        ms=units.format_ms,
        ns=units.format_ns,
        share=units.format_share,
        counted=units.counted,
        printable=units.printable,
    )
    return environment


def render_page(template: str, *, title: str, **context: object) -> str:
    """Fill a template that extends `base.html`. Every value is escaped unless it is `Markup`."""
    return _environment().get_template(template).render(title=title, **context)
