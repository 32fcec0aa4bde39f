"""The ``deploy`` verb, and ``verify --server``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from adapterctl.api import expectations
from adapterctl.api.inquiry import Inquiry
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import InconclusiveError, InputError, RefusedError, io_errors, some
from adapterctl.exporters.vllm import bundle
from adapterctl.exporters.vllm.bundle import Lock
from adapterctl.outputs.receipts import audit, read_receipt
from adapterctl.parallel import Workers
from adapterctl.paths import expanded
from adapterctl.serving.changes import Changes, changing
from adapterctl.serving.client import Server, connect
from adapterctl.serving.probes import Expectations
from adapterctl.serving.proof import NameCheck, Prover


@dataclass(frozen=True, slots=True)
class ServerCheck:
    folder: str
    server: str
    passed: bool
    noise: float  # How far the server's base is from the bundle's, in nats for each token.
    names: list[NameCheck]
    problems: list[str]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Deployment:
    folder: str
    server: str
    loaded: list[str]
    kept: list[str]
    unloaded: list[str]
    check: ServerCheck
    notes: list[str]


class ServerRefusedError(RefusedError):
    """A name does not answer as its adapter. ``result`` has the figures."""

    def __init__(self, result: ServerCheck) -> None:
        super().__init__(f"{result.server} does not serve {result.folder}.", result.problems)
        self.result = result


class ServerInconclusiveError(InconclusiveError):
    """An adapter is too faint to prove. ``result`` has the figures."""

    def __init__(self, result: ServerCheck) -> None:
        super().__init__(f"Can't tell if {result.server} serves {result.folder}.", result.problems)
        self.result = result


def verify_server(
    folder: Location,
    server: str,
    *,
    base: Location | None = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
) -> ServerCheck:
    """Prove that each of a bundle's names answers as its own adapter. It changes nothing.

    Raises `RefusedError` or `InconclusiveError`, with the `ServerCheck` as its ``result``.
    """
    with _opened(folder, server, base, trust_remote_code, threads) as (path, lock, live, expected):
        prover = Prover(live, live.models().base, expected)
        checks = [prover.check(name, a.name) for a in lock.adapters for name in a.names]
        return _conclude(path, lock, live, prover, checks)


def deploy(
    folder: Location,
    server: str,
    *,
    replace: Location | None = None,
    server_path: str | None = None,
    base: Location | None = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
) -> Deployment:
    """Load a bundle's adapters, prove them, and only then unload those of the lock ``replace``.

    On any failure, what was done is undone. ``server_path`` is where the server sees the bundle.
    """
    with io_errors():
        earlier = None if replace is None else bundle.read_lock(expanded(replace))
    retired = earlier.names if earlier else []
    with (
        _opened(folder, server, base, trust_remote_code, threads) as (path, lock, live, expected),
        changing(live) as changes,
    ):
        if earlier:
            _require_same_format(lock, earlier)
        root, present = (server_path or str(path.absolute())).rstrip("/"), changes.before.adapters
        prover = Prover(live, changes.before.base, expected)
        _conclude(path, lock, live, prover, [])  # A server with another base is left alone.
        # A stable name takes live traffic, so it moves only to an adapter that is proven.
        versioned = {served.name: served for served in lock.adapters}
        stable = {served.stable_name: served for served in lock.adapters if served.stable_name}
        moving = _moving(stable, changes, prover, retired)
        loaded, checks = [], []
        for names in (versioned, stable):
            for name, served in names.items():
                if name in moving or name not in present:
                    changes.point(name, f"{root}/{served.folder}")
                    loaded.append(name)
                checks.append(prover.check(name, served.name))
            check = _conclude(path, lock, live, prover, checks)
        current = versioned | stable
        for name in (unloaded := [n for n in retired if n in present and n not in current]):
            changes.remove(name)
    kept = [name for name in current if name in present and name not in moving]
    elsewhere = some(name for name in kept if present[name] != f"{root}/{current[name].folder}")
    notes = [f"The server still reads {elsewhere} from where it first did. Keep those folders."]
    return Deployment(
        str(path), live.address, loaded, kept, unloaded, check, notes * bool(elsewhere)
    )


def _require_same_format(lock: Lock, earlier: Lock) -> None:
    """A bundle with several chat templates or end tokens leaves them to its clients."""
    (started_with, *others), new = earlier.chat_templates, lock.chat_templates
    for what, differs in (
        ("template", len(new) == 1 and new != {None if others else started_with}),
        ("end token", not set(lock.stops) <= set(earlier.stops)),
    ):
        if differs:
            raise RefusedError(
                f"The bundle needs another {what} than the bundle that it replaces.",
                hint=f"A running server keeps its {what}. Start a new one from this bundle.",
            )


def _moving(
    stable: dict[str, bundle.Served], changes: Changes, prover: Prover, retired: list[str]
) -> set[str]:
    """The stable names that are loaded now, and from some other adapter than the bundle's."""
    paths = changes.before.adapters
    moving = {
        name
        for name, served in stable.items()
        if name in paths
        if Path(paths[name]).name != served.name or prover.check(name, served.name).problem
    }
    if taken := sorted(moving.difference(retired)):
        raise RefusedError(
            f"The server has other adapters under {some(taken)}.",
            hint="To take those names over, give the lock file that has them as --replace.",
        )
    return moving


@contextmanager
def _opened(
    folder: Location, url: str, base: Location | None, trust_remote_code: bool, threads: int | None
) -> Iterator[tuple[Path, Lock, Server, Expectations]]:
    path = expanded(folder)
    with connect(url) as server:
        with io_errors(), Workers(threads) as workers, ExitStack() as cleanup:
            if (receipt := read_receipt(path)) is None or receipt.target != "vllm":
                raise InputError(f"{path} is not a bundle.", hint="`export vllm` writes one.")
            server.models()  # A wrong address or key shows before any long work.
            audit(path, receipt, workers, cached=False).require_intact(
                path, "Export it again. To change a setting, pass it to start.sh."
            )
            lock = bundle.own_lock(path, receipt)
            inquiry = Inquiry(
                path, receipt, workers, cleanup, base, trust_remote_code=trust_remote_code
            )
            expected = expectations.find(inquiry, lock)
        yield path, lock, server, expected


def _conclude(
    folder: Path, lock: Lock, server: Server, prover: Prover, checks: list[NameCheck]
) -> ServerCheck:
    of_base = prover.base_problem()
    problems = [problem for problem in (of_base, *(c.problem for c in checks)) if problem]
    notes = []
    if alike := some(check.name for check in checks if check.alike):
        notes.append(f"Within the server's rounding of another adapter: {alike}.")
    if own := some(served.name for served in lock.adapters if served.chat_template):
        notes.append(
            f"The chat template of {own} is not the base's. The probes use none, and a running "
            "server keeps the one that it started with."
        )
    figures = (not problems, prover.noise, list(checks), problems, notes)
    result = ServerCheck(str(folder), server.address, *figures)
    if of_base or any(check.verdict == "refuse" for check in checks):
        raise ServerRefusedError(result)
    if problems:
        raise ServerInconclusiveError(result)
    return result
