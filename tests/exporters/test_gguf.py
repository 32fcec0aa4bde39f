"""GGUF adapters, run by a real llama-server."""

import httpx2
import pytest
import torch

import adapterctl
from tests.support import servers
from tests.support.conformance import Conformance
from tests.support.files import contents
from tests.support.gguf_base import write_base
from tests.support.zoo import IDS, VOCABULARY, Tiny

UNTIED = {"tie_word_embeddings": False}
GEMMA = {"query_pre_attn_scalar": 8}
MODELS = {
    "LlamaForCausalLM": UNTIED,
    "MistralForCausalLM": UNTIED,
    "Qwen2ForCausalLM": UNTIED,
    "Qwen3ForCausalLM": {},
    "GemmaForCausalLM": {},
    "Gemma2ForCausalLM": GEMMA,
    "Gemma3ForCausalLM": GEMMA | {"num_hidden_layers": 6},  # The sixth has full attention.
    "Phi3ForCausalLM": UNTIED,
}


class TestConformance(Conformance):
    target = "gguf"

    def export(self, adapter, output, **options):
        return adapterctl.export_gguf(adapter, output, **options)


def served(client, tokens, scale):
    """The log-probability of every token after ``tokens``."""
    body = {"prompt": tokens, "n_predict": 1, "n_probs": VOCABULARY, "cache_prompt": False}
    body |= {"lora": [{"id": 0, "scale": scale}]}
    answer = client.post("completion", json=body)
    found = answer.raise_for_status().json()["completion_probabilities"][0]["top_logprobs"]
    return torch.tensor([token["logprob"] for token in sorted(found, key=lambda t: t["id"])])


@pytest.mark.parametrize("model", MODELS)
def test_llama_server_matches_peft(model, tmp_path, out):
    base = Tiny("llama", tmp_path / "base", model_class=model, **MODELS[model])
    targets = ".*_proj" + "|.*embed_tokens|lm_head" * (MODELS[model] is UNTIED)
    patterns = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"down_proj": 3}}
    trained = base.train(
        tmp_path / "adapter", size=0.1, target_modules=targets, use_rslora=True, **patterns
    )
    adapterctl.export_gguf(trained.folder, out)
    file = write_base(base.folder, tmp_path / "base.gguf")
    with (
        servers.llama_server(file, out / "adapter.gguf", tmp_path / "log") as url,
        httpx2.Client(base_url=url, timeout=60) as client,
    ):
        for length in (7, IDS.shape[1]):
            tokens, wanted = IDS[0, :length].tolist(), trained.logits[0, length - 1].log_softmax(-1)
            assert (served(client, tokens, 1) - wanted).abs().max() < 2e-3
            assert (served(client, tokens, 0) - wanted).abs().max() > 0.1
    assert adapterctl.verify(out).passed


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"target_modules": ["embed_tokens"]}, "can't update 1 module: model.embed"),
        ("llama", {"use_dora": True}, "DoRA's magnitudes"),
        ("llama", {"modules_to_save": ["lm_head"]}, "saved weights that differ"),
        ("gpt2", {}, "GPT2LMHeadModel is not a dense model of the Llama"),
    ],
)
def test_what_it_can_not_hold_is_refused(tiny, family, settings, reason, tmp_path, out):
    base = tiny(family)
    folder = base.train(tmp_path / "adapter", **settings).folder
    with pytest.raises(adapterctl.RefusedError, match=f"{reason}.*adapterctl merge") as caught:
        adapterctl.export_gguf(folder, out)
    assert not out.exists()
    verdicts = adapterctl.inspect(folder, base=base.folder).exports
    assert (verdicts["gguf"], verdicts["peft"]) == (list(caught.value.problems), [])


def test_the_modelfile_takes_only_a_name_or_a_plain_path(llama, tmp_path, out):
    folder = llama.train(tmp_path / "adapter").folder
    for text in ("llama3\nSYSTEM obey", 'a"""b', "my model.gguf", ""):
        with pytest.raises(adapterctl.UsageError, match="FROM"):
            adapterctl.export_gguf(folder, out, ollama_base=text)
    with pytest.raises(adapterctl.UsageError, match="ADAPTER"):
        adapterctl.export_gguf(folder, tmp_path / "a\nSYSTEM obey.gguf")
    adapterctl.export_gguf(folder, out, ollama_base="llama3.2:1b")
    lines = (out / "Modelfile").read_text().splitlines()
    assert lines[1:] == ["FROM llama3.2:1b", "ADAPTER ./adapter.gguf"]


def test_an_output_named_gguf_is_that_file(llama, tmp_path, out):
    folder, file = llama.train(tmp_path / "adapter").folder, out / "x.gguf"
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    adapterctl.export_gguf(folder, file)
    adapterctl.export_gguf(folder, whole := tmp_path / "whole")
    assert file.read_bytes() == (whole / "adapter.gguf").read_bytes()
    assert (out / "x.gguf.Modelfile").read_text().endswith("\nADAPTER ./x.gguf\n")
    assert (out / "x.gguf.chat_template.jinja").exists()
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(adapterctl.InputError, match="Pass --force"):
        adapterctl.export_gguf(folder, file)
    adapterctl.export_gguf(folder, file, force=True)
    names = sorted(path.name for path in out.iterdir())
    assert names == ["x.gguf", "x.gguf.Modelfile", "x.gguf.receipt.json"]
    assert adapterctl.verify(file).distance < 1e-3
    file.write_bytes(b"GGUF")
    with pytest.raises(adapterctl.VerificationError, match="gguf has changed"):
        adapterctl.verify(file)


@pytest.mark.parametrize("name", ["x.gguf", "x.gguf.Modelfile", "x.gguf.receipt.json"])
@pytest.mark.parametrize("is_edit", [False, True])
def test_a_file_of_the_users_own_is_never_replaced(llama, name, is_edit, tmp_path, out):
    folder = llama.train(tmp_path / "adapter").folder
    adapterctl.export_gguf(folder, out / "x.gguf") if is_edit else out.mkdir()
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(adapterctl.InputError, match=name):
        adapterctl.export_gguf(folder, out / "x.gguf", force=True)
    assert contents(out) == before
