import hashlib
import shutil
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

import adapterctl
from adapterctl import InputError, RefusedError, UsageError
from adapterctl.registry import results, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import Parent, Result
from tests.support.files import WEIGHTS, Matrices, contents, edit_json, edit_tensors

CONFIG = "adapter_config.json"


def numbers(found):
    return [version.reference for version in found]


def score(reference, task, imported=False, **metrics):
    with Database().writing() as session:
        row = versions.resolve(session, parse(reference))
        if imported:
            results.put_imported(session, row, Result(task, metrics))
        else:
            key = f"{reference} {task} {metrics}"
            results.put(session, key, results.subject_of(row), Result(task, metrics, 10))


def test_a_version_records_the_adapter_and_its_base(registry, trained, matrices, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_AUTHOR", "ci")
    registry.add(trained(1), "support")
    added = registry.add(
        trained(2, 4), "support", tags={"team": "cx"}, note="Lower rank.", parents=["support:1"]
    )
    inspected = adapterctl.inspect(trained(2, 4), base=matrices.folder)
    assert (added.reference, added.is_new, added.digest) == ("support:2", True, inspected.digest)
    assert (added.base.fingerprint, added.base.path) == (
        inspected.base_fingerprint,
        str(matrices.folder),
    )
    assert (added.method, added.rank, added.alpha, added.targets) == ("LORA", 4, 12, ["q_proj"])
    assert added.parameters == 4 * (24 + 64 + 32 + 64)
    assert added.parents == [Parent(adapterctl.inspect(trained(1)).digest, "support:1")]
    assert (added.tags, [note.text for note in added.notes]) == ({"team": "cx"}, ["Lower rank."])
    assert (added.author, added.base_config["model_type"]) == ("ci", "llama")
    assert abs((datetime.now(UTC) - datetime.fromisoformat(added.time)).total_seconds()) < 600
    assert vars(registry.show("support")).items() <= vars(added).items()


def test_a_version_is_its_adapter_base_and_quantisation(registry, trained, matrices, tmp_path):
    moved = shutil.copytree(matrices.folder, tmp_path / "moved")
    other = Matrices(tmp_path / "other", shapes=((24, 64), (32, 64)), scale=0.03).folder
    stretched = shutil.copytree(matrices.folder, tmp_path / "stretched")
    edit_json(stretched / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    copy = shutil.copytree(trained(1), tmp_path / "copy")
    edit_json(copy / CONFIG, base_model_name_or_path=str(moved))
    for number, is_new, adapter, options in [
        (1, True, trained(1), {}),
        (1, False, trained(1), {}),
        (1, False, copy, {}),
        (2, True, trained(1), {"base": other}),
        (3, True, trained(1), {"base": stretched}),
        (4, True, trained(1), {"trained_on": "nf4"}),
        (5, True, trained(1), {"trained_on": "nf4", "double_quant": False}),
        (4, False, copy, {"trained_on": "nf4"}),
        (1, False, "support:1", {}),
    ]:
        added = registry.add(adapter, "support", **options)
        assert (added.version, added.is_new) == (number, is_new)


def test_numbers_are_never_used_again(registry, trained):
    for seed in (1, 2):
        registry.add(trained(seed), "support")
    for reference in ("support:2", "support:1"):
        registry.rm(reference)
    assert registry.list("support") == []
    assert registry.add(trained(1), "support").version == 3
    with pytest.raises(InputError, match="support:2 was removed"):
        registry.show("support:2")


def test_describing_files_are_kept_and_training_state_is_not(registry, backend, trained, out):
    kept = [
        "README.md",
        "tokenizer.json",
        "chat_template.jinja",
        "additional_chat_templates/a.jinja",
    ]
    for seed in (1, 2):
        (trained(seed) / "additional_chat_templates").mkdir()
        for name in (*kept, "optimizer.pt", "training_args.bin", "rng_state.pth", ".env"):
            (trained(seed) / name).write_text(f'"{name}"')
        added = registry.add(trained(seed), "support")
    wanted = {n: h for n, h in contents(trained(2)).items() if n in (*kept, CONFIG, WEIGHTS)}
    assert {file.name: file.sha256 for file in added.files} == wanted
    assert backend.blobs().keys() == {*wanted.values(), contents(trained(1))[WEIGHTS]}
    system = backend.system[0]
    for name, key in backend.blobs().items():
        assert hashlib.sha256(system.cat_file(key)).hexdigest() == name
    registry.get("support", out)
    assert contents(out, records=False) == wanted


def test_editing_what_get_wrote_leaves_the_store_alone(registry, trained, out):
    registry.add(trained(1), "support")
    registry.get("support", out)
    assert adapterctl.verify(out).passed
    registry.get("support", out, force=True)
    for path in (out / CONFIG, out / WEIGHTS):
        assert (path.is_symlink(), path.stat().st_nlink) == (False, 1)
        with path.open("r+b") as file:
            file.write(b"edited")
    assert registry.fsck().passed
    with pytest.raises(InputError, match="--force leaves it alone"):
        registry.get("support", out, force=True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: {}, "no tensors"),
        (lambda tensors: {k: t * ("lora_A" in k) for k, t in tensors.items()}, "changes nothing"),
        (lambda tensors: {k: t / 0 for k, t in tensors.items()}, "NaN or infinity"),
    ],
)
def test_a_broken_save_is_not_added(damage, cause, own, trained):
    edit_tensors(trained(1) / WEIGHTS, damage)
    with pytest.raises(InputError, match=cause):
        own.add(trained(1), "support")
    assert (own.list(), own.gc().blobs) == ([], 0)


@pytest.mark.parametrize(
    "name", ["../x", "a/b", "a:1", "a@b", "-a", ".", "", "a b", "é", "a\n", "a" * 97]
)
def test_unsafe_names_are_refused(name, own, trained):
    with pytest.raises(UsageError, match="can't be a name"):
        own.add(trained(1), name)


def test_aliases_roll_back_one_holder_at_a_time(registry, trained):
    for seed in (1, 2, 3):
        registry.add(trained(seed), "support")
        move = registry.promote("support", "live")
        assert (move.version, move.previous) == (seed, seed - 1 or None)
    registry.promote("support:3", "live")
    for number in (2, 1):
        assert registry.rollback("support@live").version == number
        assert registry.show("support@live").version == number
    with pytest.raises(RefusedError, match="no holder before support:1"):
        registry.rollback("support@live")
    with pytest.raises(UsageError, match="can't be an alias"):
        registry.promote("support", "Prod")


def test_rm_spares_an_aliass_holder_and_its_rollback_target(registry, trained):
    for seed in (1, 2, 1, 3):
        registry.promote(registry.add(trained(seed), "support").reference, "live")
    for reference, cause in {"support:3": "holds support@live", "support:1": "roll back"}.items():
        with pytest.raises(RefusedError, match=cause):
            registry.rm(reference)
    with pytest.raises(UsageError, match="which version"):
        registry.rm("support")
    registry.rm("support:2")
    assert registry.rollback("support@live").version == 1
    with pytest.raises(RefusedError, match="no holder before"):
        registry.rollback("support@live")
    registry.unalias("support@live")
    registry.rm("support:1")
    assert numbers(registry.list("support")) == ["support:3"]


def test_list_filters_and_sorts(registry, trained, matrices, tmp_path):
    other = Matrices(tmp_path / "other", shapes=((24, 64), (32, 64)), scale=0.03).folder
    registry.add(trained(1, 16), "a", tags={"team": "cx"})
    registry.add(trained(2, 4), "a", tags={"team": "ml"})
    last = registry.add(trained(3), "a")
    registry.add(trained(4), "b", base=other, tags={"team": "cx", "draft": ""})
    registry.promote("a:1", "live")
    score("a:1", "arc", acc=0.9)
    score("a:1", "arc", acc=0.4)  # The newest counts,
    score("a:1", "arc", acc=0.99, imported=True)  # unless it is only someone's word.
    score("a:2", "arc", acc=0.6)
    score("b:1", "arc", acc=0.5, imported=True)
    for options, wanted in [
        ({}, "a:1 a:3 b:1"),
        ({"name": "a"}, "a:1 a:2 a:3"),
        ({"all_versions": True, "sort": "rank"}, "a:2 a:3 b:1 a:1"),
        ({"name": "a", "reverse": True, "limit": 2}, "a:3 a:2"),
        ({"tags": {"team": "cx"}}, "a:1 b:1"),
        ({"tags": {"team": None, "draft": ""}}, "b:1"),
        ({"rank": 8}, "a:3 b:1"),
        ({"alias": "live"}, "a:1"),
        ({"base": other}, "b:1"),
        ({"base": last.base.fingerprint[:8]}, "a:1 a:2 a:3"),
        ({"base": "%"}, ""),
        ({"metrics": "arc/acc>=0.5"}, "a:2 b:1"),
        ({"metrics": ["arc/acc > 0.3", "arc/acc<0.45"]}, "a:1"),
        ({"sort": "arc/acc", "reverse": True}, "a:2 b:1 a:1 a:3"),
        ({"metrics": "arc/acc", "sort": "arc/acc", "limit": 1}, "a:1"),
    ]:
        assert numbers(registry.list(**options)) == wanted.split(), options
    assert registry.list("a")[0].results == [Result("arc", {"acc": 0.4}, 10)]
    assert registry.show("b").results[0].imported
    for options in ({"sort": "size"}, {"metrics": "acc>1"}, {"metrics": "arc/acc>high"}):
        with pytest.raises(UsageError):
            registry.list(**options)


def test_tags_and_notes_stay_text(registry, trained):
    text = "'); DROP TABLE tags; -- 100% \\ é\n\U0001f600"
    registry.add(trained(1), "support", tags={"a": "1", "b": "2"})
    found = registry.tag("support", {"a": text}, remove=["b"], note=text)
    assert (found.tags, found.notes[0].text) == ({"a": text}, text)
    assert numbers(registry.list(tags={"a": text})) == ["support:1"]
    for tags in ({"a": "\0"}, {"a": "x" * 10_001}, {"a b": "c"}):
        with pytest.raises(UsageError):
            registry.tag("support", tags)
    with pytest.raises(InputError, match="no tag b"):
        registry.tag("support", {"c": "3"}, remove="b")
    assert registry.show("support").tags == {"a": text}


def test_the_history_has_every_change_and_cannot_be_rewritten(registry, backend, trained, out):
    for seed in (1, 2):
        registry.promote(registry.add(trained(seed), "support").reference, "live")
    registry.add(trained(1), "other")
    registry.tag("support:1", {"a": "b"})
    registry.rollback("support@live")
    adapterctl.merge("support@live", out)
    registry.rm("support:2")
    found = [f"{event.action} {event.version}" for event in registry.log("support")]
    assert found == [
        *("add 1", "promote 1", "add 2", "promote 2", "tag 1", "rollback 1", "merge 1", "rm 2")
    ]
    assert [event.action for event in registry.log(limit=2)] == ["merge", "rm"]
    for statement in ("DELETE FROM events", "UPDATE events SET author = 'x'"):
        with pytest.raises(sa.exc.DBAPIError, match="append-only"):
            backend.execute(statement)


def test_a_wrong_reference_says_what_there_is(registry, trained):
    registry.promote(registry.add(trained(1), "support").reference, "live")
    for reference, cause in {
        "suport": "nearest is support",
        "support:2": "from 1 to 1",
        "support@canary": "It has live",
    }.items():
        with pytest.raises(InputError, match=cause):
            registry.show(reference)


def test_completion_offers_names_numbers_and_aliases(registry, trained):
    for name in ("support", "sum_up", "Sum", "other"):
        registry.add(trained(1), name)
    registry.promote(registry.add(trained(2), "support").reference, "live")
    assert sorted(registry.complete("su")) == ["sum_up", "support"]
    assert registry.complete("support:") == ["support:2", "support:1"]
    assert registry.complete("support@l") == ["support@live"]
