"""Fill a template and write it as one whole file."""

from functools import cache

import jinja2

from drmime.io.atomic import PathLike, write_text
from drmime.report.display import encode_data_uri
from drmime.report.scene import EDGE_SIGMAS
from drmime.report.template_cache import TemplateCache


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("drmime.report"),
        bytecode_cache=TemplateCache(),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Globals, because macros imported `with context` form a reference cycle that retains every image of the page.
    environment.globals.update(encode_data_uri=encode_data_uri, edge_sigmas=EDGE_SIGMAS)
    return environment


def write_page(template: str, path: PathLike, /, **values: object) -> None:
    write_text(path, _get_environment().get_template(template).render(values))
