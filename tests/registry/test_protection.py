import json
import shutil

import pytest

import adapterctl
from adapterctl import InconclusiveError, InputError, RefusedError, UsageError
from adapterctl.api.promotion import open_suite
from adapterctl.registry import results, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from tests.support.files import Matrices, edit_json
from tests.support.language import save_tokenizer


def rule(reference, suite, verdict, against=None):
    suite = open_suite(suite)
    with Database().writing() as session:
        subject = results.subject_of(versions.resolve(session, parse(reference)))
        verdicts.record(session, subject, suite.name, suite.digest, verdict, {"against": against})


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


def test_a_refusal_against_a_release_stands_until_the_holder_is_beaten(registry, trained):
    for seed in (1, 2, 3):
        rule(registry.add(trained(seed), "support").reference, "general", "pass")
    registry.promote("support:1", "prod")
    rule("support:3", "general", "refuse", "support:1")
    for lesser in (None, "./weak"):
        rule("support:3", "general", "pass", lesser)
        with pytest.raises(RefusedError, match=r"(?s)against support:1.*--against support@prod`"):
            registry.promote("support:3", "prod")
    shown = [(found.verdict, found.against) for found in registry.show("support:3").verdicts]
    assert shown == [("refuse", "support:1"), ("pass", "./weak")]
    registry.promote("support:2", "prod")
    with pytest.raises(RefusedError, match="against support:1"):
        registry.promote("support:3", "prod")
    rule("support:3", "general", "pass", "support:2")
    assert registry.promote("support:3", "prod").previous == 2


@pytest.fixture
def tickets(own, tmp_path):
    """Protect prod by a recorded task. Returns a function that records a score of it."""
    task = {"name": "tickets", "kind": "recorded", "metric": "f1", "max_drop": 0.1}
    (tmp_path / "tickets.yaml").write_text(json.dumps({"tasks": [task]}))
    own.protect("prod", suite=tmp_path / "tickets.yaml")

    def record(adapter, f1, **options):
        adapterctl.eval_record(adapter, "tickets", scores={"f1": 0.5}, baseline=True, **options)
        adapterctl.eval_record(adapter, "tickets", scores={"f1": f1}, **options)

    return record


def test_gating_again_without_the_release_ships_nothing(own, tickets, trained):
    for seed, f1 in ((1, 0.9), (2, 0.6)):
        tickets(own.add(trained(seed), "support").reference, f1)
    own.promote("support:1", "prod", run_gate=True)
    with pytest.raises(adapterctl.GateRefusedError):
        adapterctl.gate("support:2", suite="@prod", against="support@prod")
    assert adapterctl.gate("support:2", suite="@prod").verdict == "pass"
    for run_gate in (False, True):
        with pytest.raises(RefusedError):
            own.promote("support:2", "prod", run_gate=run_gate)
    tickets("support:2", 0.95)
    assert own.promote("support:2", "prod", run_gate=True).previous == 1


def test_a_pass_with_another_tokenizer_is_no_pass(own, tickets, trained, matrices, tmp_path):
    save_tokenizer(matrices.folder)
    other = shutil.copytree(matrices.folder, tmp_path / "other")
    save_tokenizer(other, chat="{{ messages[-1].content }}")
    own.add(trained(1), "support")
    for adapter in (trained(1), "support:1"):
        tickets(adapter, 0.9, base=other, allow_base_mismatch=True)
        adapterctl.gate(adapter, suite="@prod", base=other, allow_base_mismatch=True)
        with pytest.raises(InconclusiveError, match="gated on other weights, settings or tokeniz"):
            own.promote("support:1", "prod")
    assert own.promote(own.add(trained(1), "support", base=other).reference, "prod").version == 2


def test_a_folder_gated_on_a_copy_of_its_versions_base_counts(
    own, tickets, trained, matrices, tmp_path
):
    own.add(trained(1), "support")  # With no tokenizer on record, as in schema 0002.
    saved_again = shutil.copytree(matrices.folder, tmp_path / "saved-again")
    save_tokenizer(saved_again)
    edit_json(saved_again / "config.json", hidden_act="silu")
    tickets(trained(1), 0.9, base=saved_again)
    adapterctl.gate(trained(1), suite="@prod", base=saved_again)
    own.add(trained(1), "later", base=saved_again)
    assert [own.promote(name, "prod").version for name in ("support", "later")] == [1, 1]


def test_run_gate_leaves_the_holder_alone(own, tickets, trained):
    tickets(own.add(trained(1), "support").reference, 0.1)
    own.promote("support", "prod", override="The first.")
    assert own.promote("support", "prod", run_gate=True).previous == 1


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
