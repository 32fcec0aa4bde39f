"""One real vLLM server, started from a bundle's own script, for everything that needs it."""

import shutil
from collections import namedtuple

import httpx2
import pytest
import torch

import adapterctl
from tests.support import servers
from tests.support.files import WEIGHTS, edit_json, rename_tensors
from tests.support.language import save_tokenizer, talker
from tests.support.zoo import IDS

KEY = "sk-test-0123456789"
ALL_LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    "narrow": {"r": 2, "target_modules": ["k_proj", "up_proj"]},  # Parts of packed modules.
    "stabilised": ALL_LINEAR | {"r": 12, "use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2, "up_proj": 9}, "alpha_pattern": {"v_proj": 20}},
    "prefix": ALL_LINEAR,
    "pissa": {"init_lora_weights": "pissa"},
    "seventh": {},
    "eighth": {"r": 3},
    # Last, since a head's update reaches even a lone request for the base unless a slot is spare.
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
}

Live = namedtuple("Live", "url client base bundle trained names resolved tmp_path")


def logprobs(logits):
    return logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None]).ravel()


def test_a_bundle_is_served_proved_and_replaced(subtests, tmp_path, monkeypatch):
    """One test, so that no second worker starts a second server."""
    servers.vllm_environment()
    base = talker(tmp_path / "base", hidden_size=64, head_dim=32, intermediate_size=96)
    trained = {
        name: base.train(tmp_path / name, seed=seed, **settings)
        for seed, (name, settings) in enumerate(ADAPTERS.items())
    }
    rename_tensors(
        trained["prefix"].folder / WEIGHTS, lambda name: name.replace(".model.layers", ".layers")
    )
    folders = [found.folder for found in trained.values()]
    for folder in folders:
        save_tokenizer(folder)
        edit_json(folder / "tokenizer_config.json", eos_token="?")
    export = adapterctl.export_vllm(folders, tmp_path / "made", include_base=True)
    bundle = (tmp_path / "made").rename(tmp_path / "it's $(moved), here=too")
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    (resolved := tmp_path / "resolved").mkdir()
    with (
        servers.vllm(
            bundle,
            tmp_path / "log",
            *("--dtype", "float32"),
            VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
            VLLM_LORA_RESOLVER_CACHE_DIR=str(resolved),
        ) as url,
        httpx2.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {KEY}"}) as client,
    ):
        client.timeout = 600  # With a cold cache, the first request compiles kernels.
        names = {name: made.names[0] for name, made in zip(trained, export.adapters, strict=True)}
        live = Live(url, client, base, bundle, trained, names, resolved, tmp_path)
        for check in (matches_peft, stops, fits_the_resolver, finds_swapped_and_dead, deploys):
            with subtests.test(check.__name__):
                check(live)


def ask(live, name):
    body = {"model": name, "prompt": IDS[0].tolist(), "max_tokens": 1, "echo": True, "logprobs": 0}
    answer = live.client.post("completions", json=body).raise_for_status().json()
    return torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1 : IDS.shape[1]])


def loaded(live):
    return {card["id"]: card["root"] for card in live.client.get("models").json()["data"]}


def point(live, name, path):
    live.client.post("unload_lora_adapter", json={"lora_name": name})
    body = {"lora_name": name, "lora_path": str(path)}
    live.client.post("load_lora_adapter", json=body).raise_for_status()


def matches_peft(live):
    unadapted = logprobs(live.base.logits(live.base.load()))
    assert (ask(live, "base") - unadapted).abs().max() < 1e-3
    for name, served in live.names.items():
        wanted = logprobs(live.trained[name].logits)
        assert (ask(live, served) - wanted).abs().max() < 1e-3, name
        assert (unadapted - wanted).abs().max() > 1e-2
    assert adapterctl.verify_server(live.bundle, live.url).passed


def stops(live):
    """At the adapters' own end token."""
    for token, reason in ((3, "stop"), (4, "length")):
        body = {"model": live.names["narrow"], "prompt": [1, 5], "allowed_token_ids": [token]}
        answer = live.client.post("completions", json=body | {"max_tokens": 3, "temperature": 0})
        assert answer.raise_for_status().json()["choices"][0]["finish_reason"] == reason


def fits_the_resolver(live):
    shutil.copytree(live.bundle / "adapters" / live.names["patterns"], live.resolved / "found")
    assert (ask(live, "found") - logprobs(live.trained["patterns"].logits)).abs().max() < 1e-3


def finds_swapped_and_dead(live):
    names, before = live.names, loaded(live)
    point(live, names["narrow"], before[names["pissa"]])
    point(live, names["prefix"], live.trained["prefix"].folder)  # vLLM takes it, and applies none.
    point(live, names["patterns"], live.trained["patterns"].folder)
    with pytest.raises(adapterctl.RefusedError) as caught:
        adapterctl.verify_server(live.bundle, live.url)
    swapped, misscaled, dead = caught.value.problems
    assert swapped == f"{names['narrow']} answers as {names['pissa']}."
    assert misscaled.startswith(f"{names['patterns']} is 0.")
    assert dead == f"{names['prefix']} answers as the base."


def deploys(live):
    def bundle(number, **settings):
        trained = live.base.train(live.tmp_path / f"{number}/chat", seed=50 + number, **settings)
        folder = live.tmp_path / f"bundle-{number}"
        made = adapterctl.export_vllm(trained.folder, folder, stable_names=True)
        return folder, made.adapters[0].names[0], logprobs(trained.logits)

    first, old, _ = bundle(1)
    assert adapterctl.deploy(first, live.url).loaded == [old, "chat"]
    before = loaded(live)
    with pytest.raises(adapterctl.InputError, match="greater than max_lora_rank"):
        adapterctl.deploy(bundle(2, r=32)[0], live.url, replace=first / "bundle.lock")
    assert loaded(live) == before
    second, new, wanted = bundle(3)
    done = adapterctl.deploy(second, live.url, replace=first / "bundle.lock")
    assert (done.loaded, done.unloaded) == ([new, "chat"], [old])
    assert loaded(live).keys() == before.keys() - {old} | {new}
    assert (ask(live, "chat") - wanted).abs().max() < 1e-3
