"""What the Hub's client raises, as errors that name the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from adapterctl.errors import InputError, RefusedError
from adapterctl.hub.repositories import Repository

TIMEOUT_SECONDS = 30  # For a question. The client has no limit of its own.
LOG_IN = "run `hf auth login` or set HF_TOKEN"


class OfflineError(InputError):
    """The Hub was not reached, so what is in its cache may do instead."""


@contextmanager
def explained(repository: Repository, or_folder: bool = False) -> Iterator[None]:
    """``or_folder`` says that the user may have meant a folder of that name."""
    import httpx2
    from huggingface_hub import errors

    name = repository.name
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated on the Hub.", hint=f"Accept its terms on its page, then {LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {repository.revision} on the Hub.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        what = "neither a folder here nor" if or_folder else "not"
        raise InputError(
            f"{name} is {what} a repository on the Hub.", hint=f"If it is private, {LOG_IN}."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise OfflineError(f"{name} needs the Hub, and HF_HUB_OFFLINE keeps us offline.") from error
    except (httpx2.TransportError, errors.LocalEntryNotFoundError) as error:
        raise OfflineError(
            f"{name} needs the Hub, which seems to be offline: {_first_line(error)}",
            hint="Check the connection and HF_ENDPOINT.",
        ) from error
    except errors.HfHubHTTPError as error:
        raise _refusal(name, error) from error
    except (httpx2.HTTPError, ValueError) as error:  # The client's word for an answer it rejects.
        raise InputError(f"The Hub failed on {name}: {' '.join(str(error).split())}") from error


def _refusal(name: str, error: Any) -> InputError | RefusedError:
    match error.response.status_code:
        case 401:
            return InputError("The Hub does not accept your token.", hint=f"To renew it, {LOG_IN}.")
        case 403:
            return InputError(
                f"The Hub forbids this on {name}: {error.server_message or 'no reason given'}.",
                hint="Check what your token may do. Pushing needs write access.",
            )
        case 412:
            return RefusedError(
                f"Someone else changed {name} during the push, so nothing was committed.",
                hint="Look at their change, then push again.",
            )
        case 429:
            limit = re.search(r"\bt=(\d+)", error.response.headers.get("RateLimit", ""))
            wait = f"in {limit[1]} seconds" if limit else "later"
            return InputError(
                f"The Hub's rate limit stopped a request for {name}.",
                hint=f"Try again {wait}. The limit is higher with a token.",
            )
    return InputError(f"The Hub failed on {name}: {error.server_message or _first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
