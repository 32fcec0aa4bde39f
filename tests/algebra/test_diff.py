import json

import pytest
import torch
from click.testing import CliRunner

import adapterctl
from adapterctl.adapters.norms import update_norms
from adapterctl.adapters.reading import read_adapter
from adapterctl.cli.group import verbs
from adapterctl.parallel import Workers
from adapterctl.registry import results, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import Result
from tests.support.algebra import updates_of
from tests.support.files import WEIGHTS, rename_tensors


def test_norms_and_cosines_are_those_of_the_dense_updates(llama, tmp_path):
    first = llama.train(tmp_path / "a", use_rslora=True, modules_to_save=["lm_head"]).folder
    second = llama.train(tmp_path / "b", r=7, target_modules=["q_proj", "k_proj"]).folder
    result, dense = adapterctl.diff(first, second), [updates_of(first), updates_of(second)]
    modules = {module.name.rpartition(".")[2]: module for module in result.modules}
    found = [modules[name].status for name in ("q_proj", "k_proj", "lm_head")]
    assert found == ["differs", "only second", "only first"]
    both = [updates[f"{modules['q_proj'].name}.weight"].flatten() for updates in dense]
    assert modules["q_proj"].norms == pytest.approx([float(update.norm()) for update in both])
    assert modules["q_proj"].cosine == pytest.approx(float(torch.cosine_similarity(*both, 0)))
    names = sorted(dense[0] | dense[1])
    shaped = {name: 0 * update for name, update in (dense[0] | dense[1]).items()}
    whole = [torch.cat([(shaped | updates)[name].flatten() for name in names]) for updates in dense]
    assert result.cosine == pytest.approx(float(torch.cosine_similarity(*whole, 0)))
    assert result.settings.keys() == {"r", "use_rslora", "target_modules", "modules_to_save"}
    assert (result.settings["r"], result.same_base) == ([4, 7], True)


def test_experts_are_sized_as_a_merge_finds_them(tiny, tmp_path):
    base, name = tiny("mixtral"), "model.layers.0.mlp.experts"
    folder = base.train(tmp_path / "a", target_parameters=["experts.down_proj"]).folder
    before, after = (
        base.load(path).get_parameter(f"{name}.down_proj").data
        for path in (None, adapterctl.merge(folder, tmp_path / "merged").output)
    )
    with Workers() as workers:
        norms = update_norms(read_adapter(folder, workers))
    assert norms[name] == pytest.approx(float((after - before).norm()), rel=1e-4)
    assert {m.name: m.norm for m in adapterctl.inspect(folder).modules} == norms
    adapterctl.combine(folder, tmp_path / "negated", weights=[-2])
    assert adapterctl.diff(folder, tmp_path / "negated").cosine == pytest.approx(-1)


def test_experts_are_paired_with_their_own_kind(tiny, tmp_path):
    base, names = tiny("mixtral"), ["experts.gate_up_proj", "experts.down_proj"]
    one, other = (
        base.train(tmp_path / name, target_modules=[], target_parameters=[name]).folder
        for name in names
    )
    adapterctl.combine([one, other], both := tmp_path / "both")
    result = adapterctl.diff(one, both)
    assert result.cosine == pytest.approx(result.norms[0] / result.norms[1])
    single = base.train(tmp_path / "single").folder
    rename_tensors(single / WEIGHTS, lambda name: name.replace("self_attn", "mlp.experts.0"))
    assert adapterctl.diff(one, single).cosine is None


def test_the_factors_of_pissa_are_not_taken_for_its_update(llama, tmp_path):
    folder = llama.train(tmp_path / "a", init_lora_weights="pissa", size=1e-4).folder
    assert {module.norm for module in adapterctl.inspect(folder).modules} == {None}


def test_versions_show_their_scores(pair, registry):
    for folder in pair:
        registry.add(folder, "a")
    with Database().writing() as session:
        for number, metrics in {1: {"acc": 0.5}, 2: {"acc": 0.75, "loss": 2}}.items():
            subject = results.subject_of(versions.resolve(session, parse(f"a:{number}")))
            results.put(session, str(number), subject, Result("arc", metrics))
    printed = json.loads(CliRunner().invoke(verbs, ["diff", "a:1", "a:2", "--json"]).stdout)
    assert [score["values"] for score in printed["scores"]] == [[0.5, 0.75], [None, 2]]
    assert "arc/acc" in CliRunner().invoke(verbs, ["diff", "a:1", "a:2"]).stdout
    same = adapterctl.diff("a:1", next(iter(pair)))
    assert (same.identical, same.same_base, same.settings) == (True, True, {})
    assert {module.status for module in same.modules} == {"same"}
