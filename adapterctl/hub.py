"""Fetch files from the Hugging Face Hub into its usual cache."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from adapterctl.errors import InputError

SCHEME = "hf://"
_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")


def parse(reference: str) -> Repository | None:
    """The repository that ``reference`` names, or None when it can only be a path."""
    found = _REPOSITORY.fullmatch(reference.removeprefix(SCHEME))
    return Repository(found["name"], found["revision"]) if found else None


def download(
    repository: Repository, choose: Callable[[list[str], Callable[[str], Path]], list[str]]
) -> tuple[Path, Repository]:
    """Download the files that ``choose`` picks. Returns their folder and the pinned repository.

    ``choose`` gets the repository's file names, and a function that fetches one of them.
    """
    import httpx2
    import huggingface_hub as client
    from huggingface_hub import errors

    name = repository.name
    try:
        try:
            info = client.HfApi().model_info(name, revision=repository.revision)
        except (httpx2.TransportError, errors.OfflineModeIsEnabled):
            folder = _cached(repository)
            return folder, Repository(name, folder.name)
        wanted = choose(
            [file.rfilename for file in info.siblings or ()],
            lambda file: Path(client.hf_hub_download(name, file, revision=info.sha)),
        )
        # By the revision's own name, so that the cache can answer to that name offline.
        folder = Path(
            client.snapshot_download(
                name, revision=repository.revision, allow_patterns=[escape(f) for f in wanted]
            )
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated on the Hub.",
            hint="Accept its terms on its page, then run `hf auth login` or set HF_TOKEN.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {repository.revision} on the Hub.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a folder here nor a repository on the Hub.",
            hint="If it is private, run `hf auth login` or set HF_TOKEN.",
        ) from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder here, and the Hub failed: {reason}") from error
    return folder, Repository(name, folder.name)


def _cached(repository: Repository) -> Path:
    from huggingface_hub import try_to_load_from_cache

    for marker in ("config.json", "adapter_config.json"):
        path = try_to_load_from_cache(repository.name, marker, revision=repository.revision)
        if isinstance(path, str):
            return Path(path).parent
    raise InputError(
        f"{repository} is neither a folder here nor in the Hub's cache, and the Hub is offline.",
        hint="Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE.",
    )
