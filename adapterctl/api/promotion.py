"""Move a protected alias only on a pass for those very bytes, or on a reason that is logged."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from adapterctl import cache
from adapterctl.errors import InconclusiveError, InputError, RefusedError, some
from adapterctl.registry import aliases, bases, protections, references, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import Reference
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.values import Move, Protection, Ruling

if TYPE_CHECKING:
    from adapterctl.evaluation.suites import Suite

_EVALUATION = Path(__file__).parents[1] / "evaluation"


def promote(database: Database, reference: Reference, alias: str, override: str | None) -> Move:
    with database.writing() as connection:  # One transaction, so that the evidence can't change.
        row = versions.resolve(connection, reference)
        rule = protections.find(connection, row.name, alias)
        holder = aliases.holder(connection, row.name, alias)
        if rule is None or (holder and holder.id == row.id):
            return aliases.promote(connection, row, alias)
        ruling = _deciding(connection, row, rule)
        verdict = ruling.verdict if ruling else "none"
        if verdict != "pass" and override is None:
            raise _refusal(connection, row, rule, ruling)
        excuse = {} if verdict == "pass" else {"override": override}
        return aliases.promote(connection, row, alias, suite=rule.suite, verdict=verdict, **excuse)


def unalias(database: Database, name: str, alias: str, override: str | None) -> Move:
    with database.writing() as connection:
        if override is not None:
            return aliases.remove(connection, name, alias, override=override)
        if aliases.holder(connection, name, alias) and protections.find(connection, name, alias):
            raise RefusedError(
                f"{name}@{alias} is protected, and dropping it leaves nothing to roll back to.",
                hint="To go ahead regardless, pass --override REASON.",
            )
        return aliases.remove(connection, name, alias)


def gate_if_needed(
    database: Database, reference: Reference, alias: str, trust_remote_code: bool
) -> Reference:
    """Returns the version by number, so that one added during the gate can't take its place."""
    with database.reading() as connection:
        row = versions.resolve(connection, reference)
        rule = protections.find(connection, row.name, alias)
        reference = Reference(row.name, row.number)
        if rule is None or aliases.holder(connection, row.name, alias) == row:
            return reference
        if (ruling := _deciding(connection, row, rule)) and ruling.verdict == "pass":
            return reference
        release = _release(connection, row, rule, ruling)
    from adapterctl.api.gate import gate

    suite = f"{reference.name}@{alias}"
    gate(str(reference), suite=suite, against=release, trust_remote_code=trust_remote_code)
    return reference


def _deciding(connection: Connection, row: VersionRow, rule: Protection) -> Ruling | None:
    if not (rulings := verdicts.standing(connection, row)):
        return None
    digest = rule.suite_digest or _general_digest()
    holder = aliases.holder(connection, row.name, rule.alias)
    under_it = [ruling for ruling in rulings if ruling.suite_digest == digest]
    return verdicts.deciding(under_it, holder.label if holder else None)


def _release(
    connection: Connection, row: VersionRow, rule: Protection, ruling: Ruling | None
) -> str | None:
    """What a gate must be run against, to settle a verdict that stands in the way."""
    is_held = aliases.holder(connection, row.name, rule.alias) is not None
    return f"{row.name}@{rule.alias}" if is_held and ruling and ruling.against else None


def _general_digest() -> str:
    """Cached, since loading the suite would double the time of a promotion."""
    paths = [*_EVALUATION.glob("*.py"), *_EVALUATION.glob(f"builtin/{protections.GENERAL}/*")]
    key = [[str(p), (stat := p.stat()).st_size, stat.st_ctime_ns] for p in sorted(paths)]
    if (digest := cache.get("suites", key)) is None:
        from adapterctl.evaluation.suites import load_suite

        cache.put("suites", key, digest := load_suite(protections.GENERAL).digest)
    return str(digest)


def _refusal(
    connection: Connection, row: VersionRow, rule: Protection, ruling: Ruling | None
) -> RefusedError | InconclusiveError:
    target = f"{row.name}@{rule.alias}"
    summary = f"{target} needs a pass under the {rule.suite} suite, and {row.label}"
    command = f"adapterctl gate {row.label}" + f" --suite {target}" * bool(rule.suite_digest)
    if ruling:
        command += f" --against {target}" * bool(_release(connection, row, rule, ruling))
        against = f" against {ruling.against}" * bool(ruling.against)
        override = "To go ahead regardless, pass --override REASON."
        if ruling.verdict == "refuse":
            hint = f"`{command}` says why. {override}"
            return RefusedError(f"{summary} was refused{against}.", hint=hint)
        hint = f"`{command}` says how many items would settle it. {override}"
        return InconclusiveError(f"{summary} was inconclusive{against}.", hint=hint)
    hint = f"Run `{command}`, or pass --run-gate."
    if rule.suite_digest is None and not _is_causal(connection, row):
        hint = (
            "That suite is for causal language models, and this is not one. Give it a suite of "
            f"its own: `adapterctl protect {target} --suite FILE`."
        )
    others = [
        f"Its {r.verdict} under {r.suite} ({r.suite_digest[:12]}) is of other tasks or margins."
        for r in verdicts.standing(connection, row)
    ]
    if not others and row.fingerprint and verdicts.has_any(connection, row.digest):
        others = ["This adapter was gated on other weights, settings or tokenizer than its base's."]
    return InconclusiveError(f"{summary} has no verdict under it yet.", others, hint)


def _is_causal(connection: Connection, row: VersionRow) -> bool:
    from adapterctl.checkpoints.layout import Role
    from adapterctl.evaluation.subjects import is_causal

    return is_causal(bases.pin_of(connection, row).config, Role(row.task))


def parse_target(text: str) -> tuple[str | None, str]:
    """``ALIAS`` or ``@ALIAS`` for every name, or ``NAME@ALIAS`` for one."""
    name, _, alias = text.rpartition("@")
    return references.check_name(name) if name else None, references.check_alias(alias)


def protect(database: Database, target: str, suite: str | os.PathLike[str]) -> None:
    name, alias = parse_target(target)
    found = open_suite(suite)
    found.require_margins()
    rule, archive = (
        Protection(name, alias, found.name, found.digest),
        protections.archive(found.files),
    )
    with database.writing() as connection:
        protections.protect(connection, rule, archive)


def open_suite(location: str | os.PathLike[str]) -> "Suite":
    """A built-in suite, a file, or as ``[NAME]@ALIAS`` the suite that protects that alias."""
    from adapterctl.evaluation.suites import load_suite

    if not _is_stored(location):
        return load_suite(location)
    with Database().reading() as connection, tempfile.TemporaryDirectory() as scratch:
        rule = protections.find(connection, *parse_target(str(location)))
        if rule is None:
            raise InputError(f"{location} is not protected, so it has no suite.")
        if rule.suite_digest is None:
            return load_suite(protections.GENERAL)
        protections.extract(connection, rule.suite_digest, Path(scratch))
        suite = replace(load_suite(Path(scratch)), name=rule.suite)
    if suite.digest != rule.suite_digest:
        raise InputError(
            f"The suite that protects {location} no longer has the digest that it was stored with.",
            hint="Store it again with `adapterctl protect`.",
        )
    return suite


def open_to_run(location: str | os.PathLike[str], trust_remote_code: bool) -> "Suite":
    """Anyone who can write to the registry can store a suite, so its code needs the user's word."""
    suite = open_suite(location)
    if _is_stored(location) and not trust_remote_code and (code := suite.code):
        raise InputError(
            f"The suite that protects {location} has lm-eval task files, which can run any Python.",
            [f"They are {some(code, 8)}.", "`adapterctl log` shows who stored them."],
            "If you trust them, pass --trust-remote-code.",
        )
    return suite


def _is_stored(location: str | os.PathLike[str]) -> bool:
    is_word = isinstance(location, str) and "@" in location and "/" not in location
    return is_word and not Path(location).exists()
