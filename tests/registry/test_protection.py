import json
import shutil

import pytest

from adapterctl import InconclusiveError, InputError, RefusedError, UsageError
from adapterctl.api.promotion import open_suite
from adapterctl.registry import results, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from tests.support.files import Matrices, edit_json


def rule(reference, suite, verdict):
    suite = open_suite(suite)
    with Database().writing() as session:
        subject = results.subject_of(versions.resolve(session, parse(reference)))
        verdicts.record(session, subject, suite.name, suite.digest, verdict, {})


@pytest.fixture
def suite(tmp_path):
    def write(name, max_drop):
        (tmp_path / "rows.jsonl").write_text('{"text": "One."}\n{"text": "Two."}\n')
        task = {"name": "prose", "kind": "text", "data": "rows.jsonl", "text": "{text}"}
        document = {"tasks": [task | {"max_drop": max_drop}]}
        (path := tmp_path / f"{name}.yaml").write_text(json.dumps(document))
        return path

    return write


@pytest.mark.parametrize("alias", ["prod", "production"])
def test_production_moves_only_on_the_newest_verdict_being_a_pass(alias, registry, trained):
    registry.add(trained(1), "support")
    with pytest.raises(InconclusiveError, match="`adapterctl gate support:1`"):
        registry.promote("support", alias)
    rule("support", "general", "pass")
    for verdict, error in (("inconclusive", InconclusiveError), ("refuse", RefusedError)):
        rule("support", "general", verdict)
        with pytest.raises(error, match=f"was {verdict}"):
            registry.promote("support", alias)
    assert registry.show("support").aliases == []
    rule("support", "general", "pass")
    registry.promote("support", alias)
    assert [found.verdict for found in registry.show(f"support@{alias}").verdicts] == ["pass"]


def test_a_pass_is_for_those_bytes_on_that_base_as_it_was_quantised(registry, trained, tmp_path):
    other = Matrices(tmp_path / "other", shapes=((24, 64), (32, 64)), scale=0.03).folder
    stretched = shutil.copytree(tmp_path / "base", tmp_path / "stretched")
    edit_json(stretched / "config.json", rope_scaling={"type": "yarn", "factor": 4})
    registry.add(trained(1), "support")
    rule("support:1", "general", "pass")
    for adapter, options in (
        (trained(2), {}),
        (trained(1), {"base": other}),
        (trained(1), {"base": stretched}),
        (trained(1), {"trained_on": "nf4"}),
    ):
        with pytest.raises(InconclusiveError):
            registry.promote(registry.add(adapter, "support", **options).reference, "prod")
    assert registry.promote(registry.add(trained(1), "renamed").reference, "prod").version == 1


def test_a_stored_suite_outlives_its_files_and_a_laxer_pass_is_nothing(
    registry, trained, suite, tmp_path
):
    registry.add(trained(1), "support")
    rule("support", suite("lax", 0.5), "pass")
    rule("support", "general", "pass")
    digest = open_suite(suite("strict", 0.01)).digest
    registry.protect("canary", suite=tmp_path / "strict.yaml")
    for name in ("rows.jsonl", "strict.yaml"):
        (tmp_path / name).unlink()
    with pytest.raises(InconclusiveError, match="gate support:1 --suite support@canary`"):
        registry.promote("support", "canary")
    assert open_suite("support@canary").digest == digest
    rule("support", "support@canary", "pass")
    assert registry.promote("support", "canary").version == 1


def test_a_names_own_suite_comes_first_and_every_change_is_logged(registry, trained, suite):
    for name in ("support", "other"):
        registry.add(trained(1), name)
    registry.protect("support@prod", suite=suite("own", 0.1))
    rule("support", "support@prod", "pass")
    registry.promote("support", "prod")
    with pytest.raises(InconclusiveError, match="general suite"):
        registry.promote("other", "prod")
    left = registry.protect("prod", remove=True)
    assert [(found.name, found.alias) for found in left] == [
        ("support", "prod"),
        (None, "production"),
    ]
    registry.promote("other", "prod")
    changes = [
        (e.action, e.details["previous"]) for e in registry.log("support") if "protect" in e.action
    ]
    assert changes == [("protect", "general"), ("unprotect", "general")]
    with pytest.raises(InputError, match="not protected"):
        registry.protect("prod", remove=True)


def test_an_override_is_logged_and_rollback_needs_nothing(registry, trained):
    for seed in (1, 2):
        registry.add(trained(seed), "support")
        rule("support", "general", "refuse")
        with pytest.raises(UsageError, match="needs a reason"):
            registry.promote("support", "prod", override=" ")
        registry.promote("support", "prod", override="Outage.")
    details = registry.log("support")[-1].details
    assert (details["override"], details["verdict"]) == ("Outage.", "refuse")
    assert registry.rollback("support@prod").version == 1


def test_where_the_general_suite_cannot_apply_the_way_out_is_named(own, tiny, tmp_path):
    own.add(tiny("vit").train(tmp_path / "adapter").folder, "photos")
    with pytest.raises(InconclusiveError, match="adapterctl protect photos@prod --suite FILE"):
        own.promote("photos", "prod")


def test_dropping_a_protected_alias_needs_a_reason(own, trained):
    own.promote(own.add(trained(1), "support").reference, "prod", override="The first.")
    with pytest.raises(RefusedError, match="--override"):
        own.unalias("support@prod")
    own.unalias("support@prod", override="Retired.")
    assert own.log("support")[-1].details == {"alias": "prod", "override": "Retired."}
