import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

import adapterctl
from adapterctl.registry import results, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import Result
from tests.support.files import WEIGHTS, contents, edit_json, read_json, rename_tensors, tensors_of
from tests.support.hub import TOKEN, Repo
from tests.support.zoo import IDS, distance

CONFIG = "adapter_config.json"
PLAIN_PEFT = """
import json, sys, peft, torch
model = peft.AutoPeftModelForCausalLM.from_pretrained("org/tuned", revision="v1").eval()
print(json.dumps(model(torch.tensor(json.loads(sys.argv[1]))).logits.tolist()))
"""


def download(repo, folder):
    for name, data in repo.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def test_a_push_is_one_private_tagged_commit_that_plain_peft_loads(hub, cli, llama, trained):
    rename_tensors(
        trained.folder / WEIGHTS, lambda name: f"_orig_mod.{name}"
    )  # PEFT would skip these.
    cli("add", trained.folder, "support")
    pushed, repo = cli("push", "support", "org/tuned"), hub.repos["org/tuned"]
    assert (repo.private, len(repo.commits), repo.tags) == (True, 2, {"v1": pushed["commit"]})
    assert cli("show", "support")["exports"][0]["destination"] == f"hf://org/tuned@{repo.head}"
    command = [sys.executable, "-c", PLAIN_PEFT, json.dumps(IDS.tolist())]
    logits = json.loads(subprocess.check_output(command, env=os.environ | hub.env))
    assert distance(torch.tensor(logits), trained.logits) < 1e-5
    assert distance(llama.logits(llama.load()), trained.logits) > 1e-2
    assert cli("push", "support", "org/tuned")["commit"] == pushed["commit"]


def test_push_then_pull_gives_the_same_version_with_its_results_as_imported(
    hub, cli, llama, trained, elsewhere, tmp_path
):
    (trained.folder / "tokenizer_config.json").write_text(
        json.dumps({"name_or_path": str(tmp_path)})
    )
    parent = llama.train(tmp_path / "parent", seed=2).folder
    cli("add", trained.folder, "support", "--trained-on", "fp4", "--parent", parent)
    cli("inspect", "support", "--base", llama.folder)
    with Database(f"{hub.env['ADAPTERCTL_HOME']}/registry.db").writing() as session:
        subject = results.subject_of(versions.resolve(session, parse("support")))
        results.put(session, "key", subject, Result("arc | <easy>", {"acc": 0.5}, 400))
    ours = cli("show", "support")
    cli("push", "support", "org/tuned")
    theirs = cli("pull", "org/tuned", env=elsewhere)
    same = ("digest", "base", "quantization", "parents", "rank", "alpha", "parameters")
    assert [theirs[key] for key in same] == [ours[key] for key in same]
    assert len(theirs["base"]["fingerprint"]) == 64
    assert theirs["results"] == [ours["results"][0] | {"imported": True}]
    cli("promote", "tuned", "prod", env=elsewhere, fails=4)
    card = ModelCard(hub.repos["org/tuned"].files["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == ("org/base", "adapter")
    assert [(r.dataset_name, r.metric_value) for r in card.data.eval_results] == [
        ("arc | <easy>", 0.5)
    ]
    assert r"| arc \| \<easy\> | acc | 0.5 | 400 |" in card.text


def test_nothing_local_leaves_the_machine(hub, cli, llama, elsewhere, tmp_path, out):
    base = shutil.copytree(llama.folder, tmp_path / "secret-base")
    edit_json(base / "config.json", _name_or_path=str(base))
    edit_json(base / "config.json", auto_map={"AutoModel": "custom.Model"})
    (base / "custom.py").write_text("from .layers import Layer")
    for name in ("layers.py", "LICENSE"):
        (base / name).write_text("")
    for name in ("train.py", "all_results.json", "wandb/debug.log"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("secret")
    (base / "README.md").write_text("---\nlicense: mit\n---\nA secret project.")
    trained = llama.train(tmp_path / "secret-run", model=llama.load(base))
    settings = {
        "name_or_path": str(base),
        "tokenizer_file": f"{base}/tokenizer.json",
        "token": TOKEN,
    }
    (trained.folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (trained.folder / "axolotl.yml").write_text(f"output_dir: {trained.folder}")
    with (trained.folder / "README.md").open("a") as card:
        card.write(f"Tuned from [{base}](https://huggingface.co/{base}) with {TOKEN}, on ")
        card.write("/home/secret/rows.jsonl, logged to postgresql://secret@db/runs.\n")
    added = cli("add", trained.folder, "support", "-m", "secret", "--tag", "secret=secret")
    cli("merge", "support", "-o", out)
    (out / ".env").write_text("secret")
    cli("push", "support", "org/tuned")
    pushed = cli("push", out, "org/merged")
    assert {"custom.py", "layers.py", "LICENSE"} < set(pushed["files"])
    assert "all_results.json, train.py, wandb/debug.log" in pushed["notes"][-1]
    assert ModelCard(hub.repos["org/merged"].files["README.md"].decode()).data.license == "mit"
    assert "may hold local paths" in cli("push", out, "org/merged", "--with-undo", fails=3)
    sent = hub.received + b"".join(
        data for name in ("org/tuned", "org/merged") for data in hub.repos[name].files.values()
    )
    assert not [word for word in ("secret", TOKEN, tmp_path.name) if word.encode() in sent]
    pulled = cli("pull", "org/tuned", env=elsewhere)
    assert (pulled["digest"], pulled["base"]["fingerprint"]) == (
        added["digest"],
        added["base"]["fingerprint"],
    )
    assert adapterctl.verify(
        download(hub.repos["org/merged"], tmp_path / "copy"), quick=True
    ).passed


def test_a_path_that_cannot_be_dropped_stops_the_push(hub, cli, trained):
    edit_json(trained.folder / CONFIG, experts={"0": "/srv/runs/first"})
    assert "a local path or a secret in experts" in cli(
        "push", trained.folder, "org/tuned", fails=3
    )
    assert "org/tuned" not in hub.repos


def test_a_prompt_keeps_its_digest_without_its_tokenizers_path(
    hub, cli, llama, elsewhere, tmp_path
):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    folder = llama.train(tmp_path / "prompt", config).folder
    edit_json(folder / CONFIG, tokenizer_name_or_path=str(tmp_path))
    torch.save(tensors_of(folder), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    digest = cli("push", folder, "org/tuned", "--base", "org/base")["digest"]
    assert cli("pull", "org/tuned", env=elsewhere)["digest"] == digest
    copy = download(hub.repos["org/tuned"], tmp_path / "copy")
    assert tensors_of(copy).keys() == {"prompt_embeddings"}
    assert read_json(copy / CONFIG)["tokenizer_name_or_path"] == "local"


def test_a_public_repository_needs_the_flag_each_time(hub, cli, trained):
    assert not cli("push", trained.folder, "org/tuned", "--public")["private"]
    assert "is public" in cli("push", trained.folder, "org/tuned", fails=3)
    cli("push", trained.folder, "org/quiet")
    assert cli("push", trained.folder, "org/quiet", "--public")["private"]


def test_a_later_push_keeps_the_cards_prose_and_drops_stale_files(
    hub, cli, llama, trained, tmp_path
):
    (trained.folder / "chat_template.jinja").write_text("old")
    cli("add", trained.folder, "support")
    cli("push", "support", "org/tuned")
    repo = hub.repos["org/tuned"]
    front = b"---\nlicense: mit\nmodel-index: [{name: old, results: []}]\n"
    edited = repo.files["README.md"].replace(b"---\n", front, 1) + b"\nOur words.\n"
    repo.commit(repo.files | {"README.md": edited, "figure.png": b"png"})
    second = cli(
        "add", llama.train(tmp_path / "second", seed=2).folder, "support", "--base", "org/base"
    )
    assert cli("push", "support", "org/tuned")["deleted"] == ["chat_template.jinja"]
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.license, card.text.endswith("Our words.\n")) == ("mit", True)
    assert (card.text.count("| Digest |"), second["digest"] in card.text) == (1, True)
    assert "model-index" not in card.content  # Its results were of the first weights.
    assert ("figure.png" in repo.files, list(repo.tags)) == (True, ["v1", "v2"])
    cli("add", "support:2", "other")
    assert "tag v1 for something else" in cli("push", "other", "org/tuned", fails=3)
    cli("add", "support:1", "quantised", "--trained-on", "nf4")
    assert "tag v1 for something else" in cli("push", "quantised", "org/tuned", fails=3)


def test_a_commit_by_someone_else_during_the_push_is_not_overwritten(hub, cli, trained):
    hub.before["commit"] = lambda: hub.repos["org/tuned"].commit({"theirs.txt": b"first"})
    assert "Someone else changed" in cli("push", trained.folder, "org/tuned", fails=3)
    repo = hub.repos["org/tuned"]
    assert (list(repo.files), repo.tags) == (["theirs.txt"], {})


def test_a_file_that_the_hub_ignored_fails_the_push(hub, cli, trained):
    hub.repos["org/tuned"] = repo = Repo(private=True)
    repo.commit({".gitignore": b"*.safetensors"})
    assert f"lacks {WEIGHTS}" in cli("push", trained.folder, "org/tuned", fails=3)
    assert repo.tags == {}


def test_a_stale_manifest_is_not_believed(hub, cli, llama, trained, elsewhere, tmp_path):
    cli("push", trained.folder, "org/tuned", "--trained-on", "nf4")
    repo, later = hub.repos["org/tuned"], llama.train(tmp_path / "later", seed=2).folder
    repo.commit(repo.files | {WEIGHTS: (later / WEIGHTS).read_bytes()})
    pulled = cli("pull", "org/tuned", env=elsewhere)
    assert (pulled["trained_on"], "earlier adapter" in pulled["remarks"][0]) == (None, True)


def test_a_merged_folder_goes_without_its_undo_unless_asked(
    hub, cli, llama, trained, tmp_path, out
):
    cli("merge", trained.folder, "-o", out)
    cli("push", out, "org/merged")
    repo = hub.repos["org/merged"]
    assert [name for name in repo.files if name.startswith(".adapterctl/")] == [
        ".adapterctl/receipt.json"
    ]
    assert ModelCard(repo.files["README.md"].decode()).data.base_model == "org/base"
    llama.assert_behaves_like(download(repo, tmp_path / "plain"), trained)
    cli("push", out, "org/merged", "--with-undo")
    adapterctl.unmerge(download(repo, tmp_path / "whole"), tmp_path / "back")
    assert contents(tmp_path / "back", records=False) == contents(llama.folder)
    assert "holds a whole model" in cli("push", trained.folder, "org/merged", fails=3)
    cli("export", "vllm", trained.folder, "-o", tmp_path / "bundle")
    assert "holds a whole model" in cli("push", tmp_path / "bundle", "org/merged", fails=3)
    edit_json(out / "config.json", edited=True)
    assert "config.json has changed" in cli("push", out, "org/merged", fails=3)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"HF_TOKEN": ""}, "needs a token"),
        ({"HF_TOKEN": "hf_expired"}, "does not accept your token"),
        ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
    ],
)
def test_a_failed_push_names_its_cause(env, cause, cli, llama, trained):
    assert cause in cli(
        "push", trained.folder, "org/tuned", "--base", llama.folder, env=env, fails=1
    )


def test_a_base_given_to_pull_must_turn_out_to_be_the_recorded_one(
    hub, cli, llama, trained, elsewhere, tmp_path, out
):
    other = shutil.copytree(llama.folder, tmp_path / "other")
    save_file({n: t * 2 for n, t in tensors_of(other).items()}, other / "model.safetensors")
    hub.publish("org/other", other)
    cli("push", trained.folder, "org/tuned", "--base", llama.folder)
    cli("pull", "org/tuned", "--base", "org/other", env=elsewhere)
    cold = elsewhere | {"ADAPTERCTL_CACHE": str(tmp_path / "cache")}  # It knows no other copy.
    assert "different weights" in cli("merge", "tuned", "-o", out, env=cold, fails=3)


def test_a_folder_and_its_copy_on_the_hub_are_one_base(hub, cli, llama, trained, out):
    first = cli("add", trained.folder, "support", "--base", llama.folder)
    assert cli("add", trained.folder, "support")["version"] == first["version"]
    cli("add", trained.folder, "pinned")
    cli("get", "pinned", "-o", out)
    assert read_json(out / CONFIG)["revision"] == hub.repos["org/base"].head


def test_a_pulled_adapter_does_not_choose_a_folder_here_as_its_base(hub, cli, llama, trained):
    edit_json(trained.folder / CONFIG, base_model_name_or_path=str(llama.folder))
    hub.publish("org/theirs", trained.folder)
    assert "--base" in cli("pull", "org/theirs", fails=1)
