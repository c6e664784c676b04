"""Rendering reports: HTML pages from templates, and the style that all plots share."""

from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from ctxviolence.support.files import atomic_write
from ctxviolence.support.tables import escape_unprintable

# The Okabe-Ito palette, and line styles for grayscale printing.
PLOT_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", "-.", ":")
PLOT_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a dataset's name is literal
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType; publishers such as IEEE reject the default, Type 3
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
}


def render_page(path: Path, package: str, template: str, **values: Any) -> None:
    """Render `template`, from the `templates` directory of `package`, to `path`.

    `values` are escaped. The template may include `style.css`.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("ctxviolence.support")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    html = environment.get_template(template).render(values)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
