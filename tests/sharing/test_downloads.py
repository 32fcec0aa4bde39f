import shutil
from pathlib import Path

import pytest

from adapterctl.hub import has_hash
from tests.support.files import ROOT, WEIGHTS, contents, edit_json, edit_tensors, read_json
from tests.support.hub import RefusalError
from tests.support.language import save_tokenizer, write_suite
from tests.support.zoo import Tiny


def test_only_the_needed_files_are_fetched_and_the_commit_is_recorded(
    hub, cli, trained, tmp_path, out
):
    base = Tiny("llama", tmp_path / "base", save={"max_shard_size": "30KB"})
    needed = {f"org/base/{name}" for name in contents(base.folder)}
    (base.folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors"):
        (base.folder / name).write_text("large")
    commit = hub.publish("org/base", base.folder)
    cli("merge", trained.folder, "-o", out)
    assert hub.fetched == needed
    base.assert_behaves_like(out, trained)
    recorded = read_json(out / ".adapterctl" / "receipt.json")["base"]
    assert (recorded["repository"], recorded["revision"]) == ("org/base", commit)
    cli("merge", trained.folder, "-o", tmp_path / "again", env={"HF_HUB_OFFLINE": "1"})
    assert contents(tmp_path / "again") == contents(out)


def test_an_adapter_comes_from_the_hub_too(hub, cli, llama, trained, out):
    (trained.folder / "optimizer.pt").write_text("large")
    commit = hub.publish("org/tuned", trained.folder)
    cli("merge", f"hf://org/tuned@{commit}", "-o", out)
    assert "org/tuned/optimizer.pt" not in hub.fetched
    llama.assert_behaves_like(out, trained)


@pytest.mark.parametrize(
    ("base", "env", "cause"),
    [
        ("org/absent", {}, "neither a folder here nor a repository"),
        ("org/gated", {}, "is gated"),
        ("org/base@v9", {}, "no revision v9"),
        ("org/base", {"HF_HUB_OFFLINE": "1"}, "offline"),
    ],
)
def test_failures_name_their_cause(base, env, cause, hub, cli, llama, trained, out):
    hub.publish("org/gated", llama.folder, gated=True)
    assert cause in cli("merge", trained.folder, "--base", base, "-o", out, env=env, fails=1)
    error = cli("add", trained.folder, "a", "--base", base, env=env, fails=1)
    assert (cause in error, "--base" in error) == (True, True)


def test_add_pins_a_hub_base_without_its_weights(hub, cli, llama, trained, tmp_path, out):
    commit = hub.repos["org/base"].head
    added = cli("add", trained.folder, "support")
    assert added["base"] == {
        "fingerprint": None,
        "repository": "org/base",
        "revision": commit,
        "path": None,
    }
    assert hub.fetched == {"org/base/config.json"}
    changed = shutil.copytree(llama.folder, tmp_path / "changed")
    edit_tensors(changed / "model.safetensors", lambda t: t["model.norm.weight"].add_(1))
    hub.publish("org/base", changed)
    merged = cli("merge", "support", "-o", out)
    llama.assert_behaves_like(out, trained)
    assert cli("show", "support")["base"]["fingerprint"] == merged["base_fingerprint"]
    error = cli("merge", "support", "--base", "org/base", "-o", tmp_path / "new", fails=3)
    assert "1 of 20 tensors differ: model.norm.weight" in error


def test_the_revision_that_an_adapter_records_is_the_one_pinned(hub, cli, llama, trained):
    hub.repos["org/base"].tags["old"] = commit = hub.repos["org/base"].head
    hub.publish("org/base", llama.folder)
    edit_json(trained.folder / "adapter_config.json", revision="old")
    assert (
        cli("add", trained.folder, "a")["base"]["revision"] == commit != hub.repos["org/base"].head
    )


def test_a_base_that_arrives_with_wrong_bytes_is_neither_used_nor_kept(
    hub, cli, llama, trained, out
):
    hub.corrupt.add("model.safetensors")
    assert "does not have the hash" in cli("merge", trained.folder, "-o", out, fails=3)
    hub.corrupt.clear()
    cli("merge", trained.folder, "-o", out)
    llama.assert_behaves_like(out, trained)


def test_a_cached_base_with_other_hashes_gives_no_fingerprint(hub, cli, trained, out):
    cli("add", trained.folder, "support")
    cli("inspect", trained.folder, "--base", "org/base")
    (cached,) = Path(hub.env["HF_HUB_CACHE"]).glob("*/snapshots/*/model.safetensors")
    data = (blob := cached.resolve()).read_bytes()
    blob.unlink()
    blob.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "does not have the Hub's hashes" in cli("merge", "support", "-o", out, fails=3)
    assert cli("show", "support")["base"]["fingerprint"] is None


def test_a_hub_bases_tokenizer_is_pinned_and_travels_with_a_push(
    hub, cli, llama, trained, elsewhere, tmp_path
):
    save_tokenizer(base := shutil.copytree(llama.folder, tmp_path / "base"))
    hub.publish("org/base", base)
    cli("push", trained.folder, "org/tuned")
    cli("pull", "org/tuned", env=elsewhere)
    cli("inspect", "tuned", "--base", base, env=elsewhere)
    save_tokenizer(base, chat="{{ messages }}")
    assert "chat template differs" in cli(
        "inspect", "tuned", "--base", base, env=elsewhere, fails=3
    )


def test_a_folders_pass_counts_for_a_version_added_without_its_bases_weights(
    hub, cli, trained, tmp_path
):
    task = {"name": "calls", "kind": "recorded", "metric": "f1", "min_gain": 0.1}
    cli("protect", "prod", "--suite", write_suite(tmp_path, task))
    assert cli("add", trained.folder, "support")["base"]["fingerprint"] is None
    for score in (["f1=0.5", "--baseline"], ["f1=0.9"]):
        cli("eval", "record", trained.folder, "--task", "calls", "--score", *score)
    cli("gate", trained.folder, "--suite", "@prod")
    assert cli("promote", "support", "prod")["version"] == 1


def test_a_local_copy_with_the_pinned_hashes_saves_the_download(hub, cli, llama, trained, tmp_path):
    cli("add", trained.folder, "support")
    again = cli("add", trained.folder, "support", "--base", llama.folder)
    assert (again["version"], again["is_new"], bool(again["base"]["fingerprint"])) == (
        1,
        False,
        True,
    )
    assert hub.fetched == {"org/base/config.json"}


def test_a_resharded_copy_is_compared_with_the_pinned_weights(hub, cli, trained, tmp_path, out):
    resharded = Tiny("llama", tmp_path / "resharded", save={"max_shard_size": "30KB"}).folder
    cli("add", trained.folder, "support")
    merge = ("merge", "support", "--base", resharded, "-o", out)
    assert "must be compared" in cli(*merge, env={"HF_HUB_OFFLINE": "1"}, fails=1)
    assert cli(*merge)["base_fingerprint"] == cli("show", "support")["base"]["fingerprint"]


def test_pull_takes_any_peft_repository_at_a_revision_and_in_a_subfolder(
    hub, cli, llama, trained, tmp_path, out
):
    stated = (
        "model-index:\n- results:\n  - dataset: {name: arc}\n    metrics: [{type: acc, value: 0.5}]"
    )
    (trained.folder / "README.md").write_text(f"---\n{stated}\n---\nProse.\n")
    commit = hub.publish("org/tuned", trained.folder, under="runs/best/")
    hub.repos["org/tuned"].tags["paper"] = commit
    hub.publish("org/tuned", llama.train(tmp_path / "later", seed=2).folder)
    assert "--subfolder` takes one of runs/best" in cli("pull", "org/tuned@paper", fails=1)
    pulled = cli("pull", "org/tuned@paper", "--subfolder", "runs/best/")
    assert (pulled["name"], pulled["origin"]) == ("tuned", f"hf://org/tuned@{commit}/runs/best")
    assert [(r["task"], r["metrics"], r["imported"]) for r in pulled["results"]] == [
        ("arc", {"acc": 0.5}, True)
    ]
    cli("merge", "tuned", "-o", out)
    llama.assert_behaves_like(out, trained)


def test_pull_refuses_wrong_bytes_and_mends_its_cache(hub, cli, trained):
    hub.publish("org/tuned", trained.folder)
    hub.corrupt.add(WEIGHTS)
    assert "does not have the hash" in cli("pull", "org/tuned", fails=3)
    assert cli("list") == []
    hub.corrupt.clear()
    files = {file["name"]: file["sha256"] for file in cli("pull", "org/tuned")["files"]}
    assert files == contents(trained.folder)


def test_pull_names_the_cause_of_a_failure(hub, cli, trained):
    hub.publish("org/tuned", trained.folder)
    hub.publish("org/gated", trained.folder, gated=True)
    hub.publish("org/private", trained.folder, private=True)
    assert "is gated" in cli("pull", "org/gated", fails=1)
    assert "If it is private" in cli("pull", "org/private", env={"HF_TOKEN": ""}, fails=1)
    assert "is not an adapter" in cli("pull", "org/base", fails=1)
    assert "HF_HUB_OFFLINE" in cli("pull", "org/tuned", env={"HF_HUB_OFFLINE": "1"}, fails=1)

    def limit():
        raise RefusalError(429, headers={"RateLimit": '"api";r=0;t=55'})

    hub.before["info"] = limit
    assert "rate limit stopped a request for org/tuned.\n  Try again in 55" in cli(
        "pull", "org/tuned", fails=1
    )
    hub.shutdown()
    hub.socket.close()
    assert "Check the connection" in cli("pull", "org/tuned", fails=1)


def test_a_xet_hash_is_confirmed_too():
    from hf_xet import hash_files

    stated = f"xet:{hash_files([str(ROOT / 'LICENSE')])[0].hash}"
    assert (has_hash(ROOT / "LICENSE", stated), has_hash(ROOT / "README.md", stated)) == (
        True,
        False,
    )
