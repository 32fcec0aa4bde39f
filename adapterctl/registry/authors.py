"""Who is making a change. It is what the environment says, and proves nothing."""

import getpass
import os

_VARIABLES = ("ADAPTERCTL_AUTHOR", "GITHUB_ACTOR", "GITLAB_USER_LOGIN")


def current() -> str:
    try:
        return next(filter(None, map(os.environ.get, _VARIABLES)), None) or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have a number and no name.
        return "unknown"
