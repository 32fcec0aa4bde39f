"""Where each page lies in the site. No address needs quoting in a URL or an attribute."""

import re

from markupsafe import Markup

from adapterctl.documents import digest_of

INDEX = "index.html"

# Any disk takes these as they are. Windows drops a last dot, and keeps some names for devices.
_PORTABLE = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9][a-z0-9._-]*(?<!\.)")


def folder(name: str) -> Markup:
    """`Support` and `support` are two names, but one folder on most Macs. No name has a "~"."""
    if not _PORTABLE.fullmatch(name):
        name = f"{re.sub('[^a-z0-9-]', '_', name.lower())}~{digest_of(name)[:16]}"
    return Markup(f"adapters/{name}/")


def listing(page: int) -> Markup:
    return Markup(INDEX if page == 1 else f"page-{page}.html")


def adapter(name: str, page: int = 1) -> Markup:
    return folder(name) + listing(page)


def version(name: str, number: int) -> Markup:
    return folder(name) + f"{number}.html"
