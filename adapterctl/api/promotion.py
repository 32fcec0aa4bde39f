"""Move a protected alias only on a pass for those very bytes, or on a reason that is logged."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy.orm import Session

from adapterctl import cache
from adapterctl.errors import InconclusiveError, InputError, RefusedError
from adapterctl.registry import aliases, protections, references, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import Reference
from adapterctl.registry.tables import SuiteRow, VersionRow
from adapterctl.registry.values import Move, Protection

if TYPE_CHECKING:
    from adapterctl.evaluation.suites import Suite

_EVALUATION = Path(__file__).parents[1] / "evaluation"


def promote(database: Database, reference: Reference, alias: str, override: str | None) -> Move:
    with database.writing() as session:  # One transaction, so that the evidence can't change.
        row = versions.resolve(session, reference)
        rule = protections.find(session, row.name, alias)
        if rule is None or aliases.holder(session, row.name, alias) is row:
            return aliases.promote(session, row, alias)
        verdict = _verdict(session, row, rule)
        if verdict != "pass" and override is None:
            raise _refusal(session, row, rule, verdict)
        excuse = {} if verdict == "pass" else {"override": override}
        return aliases.promote(
            session, row, alias, suite=rule.suite, verdict=verdict or "none", **excuse
        )


def unalias(database: Database, name: str, alias: str, override: str | None) -> Move:
    with database.writing() as session:
        if override is not None:
            return aliases.remove(session, name, alias, override=override)
        if aliases.holder(session, name, alias) and protections.find(session, name, alias):
            raise RefusedError(
                f"{name}@{alias} is protected, and dropping it leaves nothing to roll back to.",
                hint="To go ahead regardless, pass --override REASON.",
            )
        return aliases.remove(session, name, alias)


def gate_if_needed(database: Database, reference: Reference, alias: str) -> Reference:
    """Returns the version by number, so that one added during the gate can't take its place."""
    with database.reading() as session:
        row = versions.resolve(session, reference)
        rule = protections.find(session, row.name, alias)
        needed = rule is not None and _verdict(session, row, rule) != "pass"
        reference = Reference(row.name, row.number)
    if needed:
        from adapterctl.api.gate import gate

        gate(str(reference), suite=f"{reference.name}@{alias}")
    return reference


def _verdict(session: Session, row: VersionRow, rule: Protection) -> str | None:
    found = verdicts.newest(session, row)
    ruling = found.get(rule.suite_digest or _general_digest()) if found else None
    return ruling.verdict if ruling else None


def _general_digest() -> str:
    """Cached, since loading the suite would double the time of a promotion."""
    paths = [*_EVALUATION.glob("*.py"), *_EVALUATION.glob(f"builtin/{protections.GENERAL}/*")]
    key = [[str(p), (stat := p.stat()).st_size, stat.st_ctime_ns] for p in sorted(paths)]
    if (digest := cache.get("suites", key)) is None:
        from adapterctl.evaluation.suites import load_suite

        cache.put("suites", key, digest := load_suite(protections.GENERAL).digest)
    return str(digest)


def _refusal(
    session: Session, row: VersionRow, rule: Protection, verdict: str | None
) -> RefusedError | InconclusiveError:
    target = f"{row.name}@{rule.alias}"
    summary = f"{target} needs a pass under the {rule.suite} suite, and {row.label}"
    command = f"adapterctl gate {row.label}" + f" --suite {target}" * bool(rule.suite_digest)
    override = "To go ahead regardless, pass --override REASON."
    if verdict == "refuse":
        return RefusedError(f"{summary} was refused.", hint=f"`{command}` says why. {override}")
    if verdict:
        hint = f"`{command}` says how many items would settle it. {override}"
        return InconclusiveError(f"{summary} was inconclusive.", hint=hint)
    hint = f"Run `{command}`, or pass --run-gate."
    if rule.suite_digest is None and not _is_causal(row):
        hint = (
            "That suite is for causal language models, and this is not one. Give it a suite of "
            f"its own: `adapterctl protect {target} --suite FILE`."
        )
    others = [
        f"Its {other.verdict} under {other.suite} ({digest[:12]}) is of other tasks or margins."
        for digest, other in verdicts.newest(session, row).items()
    ]
    return InconclusiveError(f"{summary} has no verdict under it yet.", others, hint)


def _is_causal(row: VersionRow) -> bool:
    from adapterctl.checkpoints.layout import Role
    from adapterctl.evaluation.subjects import is_causal

    return is_causal(row.base.config, Role(row.task))


def parse_target(text: str) -> tuple[str | None, str]:
    """``ALIAS`` or ``@ALIAS`` for every name, or ``NAME@ALIAS`` for one."""
    name, _, alias = text.rpartition("@")
    return references.check_name(name) if name else None, references.check_alias(alias)


def protect(database: Database, target: str, suite: str | os.PathLike[str]) -> None:
    name, alias = parse_target(target)
    found = open_suite(suite)
    found.require_margins()
    row = SuiteRow(digest=found.digest, name=found.name, archive=protections.archive(found.files))
    with database.writing() as session:
        protections.protect(session, name, alias, row)


def open_suite(location: str | os.PathLike[str]) -> "Suite":
    """A built-in suite, a file, or as ``[NAME]@ALIAS`` the suite that protects that alias."""
    from adapterctl.evaluation.suites import load_suite

    if (
        not isinstance(location, str)
        or "@" not in location
        or "/" in location
        or Path(location).exists()
    ):
        return load_suite(location)
    with Database().reading() as session, tempfile.TemporaryDirectory() as scratch:
        rule = protections.find(session, *parse_target(location))
        if rule is None:
            raise InputError(f"{location} is not protected, so it has no suite.")
        if rule.suite_digest is None:
            return load_suite(protections.GENERAL)
        protections.extract(session, rule.suite_digest, Path(scratch))
        suite = replace(load_suite(Path(scratch)), name=rule.suite)
    if suite.digest != rule.suite_digest:
        raise InputError(
            f"The suite that protects {location} no longer has the digest that it was stored with.",
            hint="Store it again with `adapterctl protect`.",
        )
    return suite
