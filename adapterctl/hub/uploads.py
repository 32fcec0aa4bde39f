"""Publish a folder to the Hub as one commit. Slow to import."""

from collections.abc import Collection
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token

from adapterctl.errors import InputError, RefusedError, some
from adapterctl.hub.failures import LOG_IN, explained
from adapterctl.hub.repositories import Repository
from adapterctl.hub.trees import Tree, has_hash, look_up


def open_for_writing(repository: Repository, public: bool) -> Tree:
    """The repository's head. It is created if need be, and its visibility is never changed."""
    if not (get_token() or constants.HF_HUB_OFFLINE):
        raise InputError("Pushing needs a token, and there is none.", hint=f"First {LOG_IN}.")
    name = repository.name
    if repository.revision in (None, constants.DEFAULT_REVISION):  # A new one has no other branch.
        with explained(repository):
            name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
    head = look_up(Repository(name, repository.revision))
    if not (head.is_private or public):
        raise RefusedError(
            f"{name} is public, so anyone could download this.", hint="Pass --public to go on."
        )
    return head


def tags(repository: Repository) -> set[str]:
    with explained(repository):
        return {tag.name for tag in HfApi().list_repo_refs(repository.name).tags}


def commit(
    head: Tree, branch: str | None, files: dict[str, Path], stale: Collection[str], message: str
) -> Tree:
    """Commit on top of ``head`` or not at all, and see that the Hub then has these very files."""
    name = head.repository.name
    with explained(Repository(name, branch)):
        made = HfApi().create_commit(
            name,
            [
                *(CommitOperationAdd(file, path) for file, path in files.items()),
                *(CommitOperationDelete(file, is_folder=False) for file in stale),
            ],
            commit_message=message,
            revision=branch,
            parent_commit=head.repository.revision,
        )
    # The client leaves out what a .gitignore matches, and skips an empty commit unguarded.
    tree = look_up(Repository(name, made.oid))
    if wrong := [n for n, path in files.items() if not has_hash(path, tree.hashes.get(n, ""))]:
        raise RefusedError(
            f"After the push, {tree.repository} lacks {some(wrong)}, or has other bytes there.",
            hint="Check its .gitignore, and whether someone else pushed at the same time.",
        )
    return tree


def tag(tree: Tree, name: str) -> None:
    with explained(tree.repository):
        HfApi().create_tag(tree.repository.name, tag=name, revision=tree.repository.revision)
