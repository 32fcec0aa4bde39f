"""Fill the templates. Whatever they print is escaped, and loses its paths and secrets."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
from markupsafe import Markup

from adapterctl import errors, hub, privacy
from adapterctl.reports import wording
from adapterctl.reports.html import addresses, heat, intervals
from adapterctl.version import __version__

START = "<!doctype html>\n<!-- adapterctl -->"
STYLE = "style.css"

_HERE = Path(__file__).parent
_MAY_BE_PRIVATE = re.compile(r"[/\\_]")  # Every path and secret has one. Most texts have none.
_KEPT_TEXTS = 4096


def static(name: str) -> str:
    return (_HERE / "static" / name).read_text("utf-8")


def public_name(label: str) -> str:
    """What to call an adapter or a model: its reference or Hub id, or its folder's last part."""
    if label.startswith(hub.SCHEME) or hub.parse(label.split(" in ")[0]):
        return label
    if repository := hub.snapshot_of(Path(label)):
        return repository.name
    if "/" in label or "\\" in label:
        return PureWindowsPath(label).name or privacy.LOCAL  # It splits at either kind of slash.
    return label


class Renderer:
    def __init__(self, private: Iterable[str | None] = ()) -> None:
        """``private`` lists paths and addresses to hide, besides whatever looks like one."""
        known = {place for place in private if place and public_name(place) != place}

        @functools.lru_cache(_KEPT_TEXTS)
        def text(value: str) -> str:
            if _MAY_BE_PRIVATE.search(value):
                value = privacy.prose(value, [p for p in known if p.lstrip("/") in value])
            return value if value.isprintable() else wording.printable(value)

        self.text = text
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE / "templates"),
            autoescape=True,
            finalize=lambda value: text(value) if type(value) is str else value,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
            auto_reload=False,
        )
        self._templates.globals |= {
            "at": addresses,
            "heat": heat,
            "intervals": intervals,
            "wording": wording,
            "count": errors.count,
            "release": __version__,
            "start": Markup(START),
        }
        self._templates.filters |= {
            "text": text,
            "public": public_name,
            "size": errors.size,
            "some": errors.some,
            "grouped": "{:,}".format,
            "short": "{:g}".format,
        }

    def page(self, template: str, root: str, **values: Any) -> str:
        """A page of the site, from which ``root`` leads back to the top."""
        return self._templates.get_template(template).render(values, root=Markup(root), style=None)

    def alone(self, template: str, **values: Any) -> str:
        """A page that needs no other file."""
        style = static(STYLE)
        digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        own = {"style": Markup(style), "style_hash": Markup(digest)}
        return self._templates.get_template(template).render(values | own)
