"""The Hugging Face Hub, through its own client, which is imported only when it is needed."""

from adapterctl.hub.downloads import download, fetch
from adapterctl.hub.repositories import SCHEME, Repository, parse, snapshot, snapshot_of
from adapterctl.hub.trees import Tree, has_hash, look_up

__all__ = [
    "SCHEME",
    "Repository",
    "Tree",
    "download",
    "fetch",
    "has_hash",
    "look_up",
    "parse",
    "snapshot",
    "snapshot_of",
]
