"""A bundle's own files: the lock, the server's config and the start script. See docs/formats.md."""

import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import files
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import Json, render
from adapterctl.errors import InputError, UsageError, some
from adapterctl.exporters import peft
from adapterctl.exporters.vllm.rules import RANKS
from adapterctl.outputs.receipts import BaseRecord, read_record
from adapterctl.outputs.staging import Stage

LOCK, CONFIG, SCRIPT, PROBES = "bundle.lock", "vllm.yaml", "start.sh", "probes.json"
ADAPTERS, BASE, TEMPLATES = "adapters", "base", "templates"
FORMAT = 1

_MOST_IN_A_BATCH = 8  # Each slot takes GPU memory for an adapter of the largest rank.
_CPU_CACHE_BYTES = 8 << 30  # Adapters beyond this are read from disk again when they are needed.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")

_START = f"""#!/bin/sh
# Starts vLLM on this bundle, wherever it lies. Arguments go to `vllm serve`, and override {CONFIG}.
set -eu
CDPATH= cd -- "$(dirname -- "$0")"
exec vllm serve "$@" --config {CONFIG}
""".encode()


@dataclass(frozen=True, slots=True)
class Served:
    name: str  # Carries the version or the digest, and is its folder's name too.
    stable_name: str | None
    version: str | None
    digest: str
    rank: int
    chat_template: str | None  # The bundle's file of it, where it is not the base's.

    @property
    def names(self) -> list[str]:
        return [self.name, *filter(None, [self.stable_name])]

    @property
    def folder(self) -> str:
        return f"{ADAPTERS}/{self.name}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Lock:
    format: int = FORMAT
    base: BaseRecord
    trained_on: Scheme | None
    adapters: list[Served]

    def render(self) -> bytes:
        return render(asdict(self))


def read_lock(path: Path) -> Lock:
    """``path`` is the file, or a bundle's folder."""
    path = path / LOCK if path.is_dir() else path
    lock = read_record(path, Lock, FORMAT)
    if odd := [n for served in lock.adapters for n in served.names if not _NAME.fullmatch(n)]:
        raise InputError(f"{path} is damaged: {odd[0]!r} is not a served name.")
    return lock


def bare_name(text: str) -> str:
    """A name that means nothing to YAML, a shell, a URL or vLLM's argument parser."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:96] or "adapter"


def served_name(bare: str, adapter: Adapter) -> str:
    """vLLM caches by name, so a name must never come to mean other weights."""
    if adapter.version:
        return f"{bare}-v{adapter.version.rpartition(':')[2]}"
    return f"{bare}-{adapter.digest[:12]}"


def check_names(labels: list[str], adapters: list[Served], base: Checkpoint) -> None:
    owners = defaultdict(list, {base_name(base).lower(): ["the base"]})
    for label, served in zip(labels, adapters, strict=True):
        for name in served.names:
            owners[name.lower()].append(label)  # Some file systems ignore case.
    if clashes := [f"{some(o)} would all be {name}." for name, o in owners.items() if len(o) > 1]:
        hint = "Give each adapter once. With --stable-names, give one version of each name."
        raise UsageError("Two models can't be served under one name.", clashes, hint)


def base_name(base: Checkpoint) -> str:
    return base.repository.name if base.repository else BASE


def base_fields(base: Checkpoint, included: bool) -> Json:
    """The filesystem resolver takes only adapters that name the base exactly as the server does."""
    inside = {"base_model_name_or_path": f"./{BASE}", "revision": None}
    return inside if included else peft.base_fields(base)


def base_files(base: Checkpoint) -> dict[str, Path]:
    names = (*base.shards, *filter(None, [base.index]), *base.others)
    return {f"{BASE}/{n}": base.folder / n for n in names if not n.startswith(f"{files.RECORDS}/")}


def server_config(
    lock: Lock, base: Checkpoint, included: bool, largest_bytes: int, max_loras: int | None
) -> bytes:
    import yaml

    fields = base_fields(base, included)
    # A relative path that does not exist is looked for on the Hub, unless it starts with a dot.
    modules = [f"{name}=./{served.folder}" for served in lock.adapters for name in served.names]
    # One spare, for `deploy`. And with none, vLLM's CPU back end applies an adapter to the base.
    slots = max_loras or min(len(modules) + 1, _MOST_IN_A_BATCH)
    rank = max(served.rank for served in lock.adapters)
    template, *others = {served.chat_template for served in lock.adapters}
    settings = {
        "model": fields["base_model_name_or_path"],
        "revision": fields["revision"],
        "served-model-name": base_name(base),
        "quantization": "bitsandbytes" if lock.trained_on else None,
        "chat-template": f"./{template}" if template and not others else None,
        "enable-lora": True,
        "max-lora-rank": next(allowed for allowed in RANKS if allowed >= rank),
        "max-loras": slots,
        "max-cpu-loras": max(slots, min(2 * len(modules), _CPU_CACHE_BYTES // largest_bytes)),
        "lora-modules": modules,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    text: str = yaml.safe_dump(given, sort_keys=False, width=float("inf"))
    return f"# Paths start from this folder. {SCRIPT} goes there first.\n{text}".encode()


def put_own_files(stage: Stage, lock: Lock, config: bytes) -> None:
    for name, content in {LOCK: lock.render(), CONFIG: config, SCRIPT: _START}.items():
        stage.put(name, content)
    script = stage.path(SCRIPT)
    mode = script.stat().st_mode
    script.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.
