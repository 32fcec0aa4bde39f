"""Proofs and deployments against a stand-in for vLLM, which can be made to fail."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from click.testing import CliRunner

import adapterctl
from adapterctl.cli.group import verbs
from adapterctl.serving.changes import changing
from adapterctl.serving.client import Models
from adapterctl.serving.probes import Expectations
from adapterctl.serving.proof import Prover
from tests.support.files import WEIGHTS, edit_tensors

KEY = "sk-secret-0123456789"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def respond(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        route = self.path.removeprefix("/v1/")
        self.server.calls.append((route, body.get("lora_name"), self.headers["Authorization"]))
        status, answer = self.server.fault(route, body) or getattr(self.server, route)(**body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = respond  # noqa: N815


class StandIn(HTTPServer):
    """vLLM's four routes, computed by PEFT."""

    def __init__(self, base):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base, self.paths, self.calls, self.dtype = base, {}, [], torch.float32
        self.networks = {"base": base.load()}
        self.fault = lambda route, body: None

    def models(self):
        cards = [{"id": name, "root": path, "parent": "base"} for name, path in self.paths.items()]
        return 200, {"data": [{"id": "base", "root": "/base", "parent": None}, *cards]}

    def load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.paths or not Path(lora_path).is_dir():
            return 404, {"error": {"message": "No adapter found"}}
        self.networks[lora_name] = peft.PeftModel.from_pretrained(self.base.load(), lora_path)
        self.paths[lora_name] = lora_path
        return 200, "Success"

    def unload_lora_adapter(self, lora_name):
        del self.networks[lora_name], self.paths[lora_name]
        return 200, "Success"

    def completions(self, model, prompt, **options):
        if model not in self.networks:
            return 404, {"error": {"message": "No such model"}}
        with torch.no_grad():
            logits = self.networks[model].to(self.dtype)(torch.tensor([prompt])).logits[0].float()
        found = logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
        return 200, {"choices": [{"logprobs": {"token_logprobs": [None, *found, -1.0]}}]}


@pytest.fixture
def server(llama, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with StandIn(llama) as found:
        threading.Thread(target=found.serve_forever, args=[0.01], daemon=True).start()
        yield found
        found.shutdown()


@pytest.fixture(scope="module")
def bundles(tiny, tmp_path_factory):
    """Two releases of `chat`, each with the same `help`."""
    root, base = tmp_path_factory.mktemp("bundles"), tiny("llama")
    same = base.train(root / "help", seed=9).folder
    for name, seed in (("old", 1), ("new", 2)):
        chat = base.train(root / f"{seed}/chat", seed=seed).folder
        adapterctl.export_vllm([chat, same], root / name, stable_names=True)
    return root / "old", root / "new"


def versioned(bundle):
    return sorted(path.name for path in (bundle / "adapters").iterdir())


@contextmanager
def left_as_it_was(server, error, match):
    before = dict(server.paths)
    with pytest.raises(error, match=match):
        yield
    assert server.paths == before


def test_old_names_go_only_after_the_new_ones_are_proved(server, bundles):
    (old, new), (chat, same) = bundles, versioned(bundles[1])
    adapterctl.deploy(old, server.url)
    with left_as_it_was(server, adapterctl.RefusedError, "other adapters under chat"):
        adapterctl.deploy(new, server.url)
    server.calls.clear()
    done = adapterctl.deploy(new, f"{server.url}/v1/", replace=old / "bundle.lock")
    assert (done.loaded, done.kept) == ([chat, "chat"], [same, "help"])
    assert f"{same}, help from where it first did" in done.notes[0]
    assert server.calls[-1] == ("unload_lora_adapter", versioned(old)[0], f"Bearer {KEY}")
    assert adapterctl.deploy(new, server.url, replace=old).loaded == []
    with pytest.raises(adapterctl.RefusedError) as caught:
        adapterctl.verify_server(old, server.url)
    missing, stranger = caught.value.problems
    assert missing == f"{versioned(old)[0]} is not served."
    assert stranger.startswith("chat is 0.")


def test_a_failure_at_any_change_is_undone(server, bundles):
    old, new = bundles
    adapterctl.deploy(old, server.url)
    for failing in range(4):  # Load the version, unload and load the stable name, unload the old.
        changes = iter(range(99))
        server.fault = lambda route, body, n=failing, changes=changes: (
            (500, "broke") if route.endswith("_adapter") and next(changes) == n else None
        )
        with left_as_it_was(server, adapterctl.InputError, "answered 500"):
            adapterctl.deploy(new, server.url, replace=old)


def test_a_load_that_outlives_ctrl_c_is_undone():
    """vLLM finishes it, under a lock that other changes of that name wait for."""
    paths, pending = {"chat": "old"}, {}

    def load(name, path):
        if path == "new":
            pending[name] = path
            raise KeyboardInterrupt
        settle()
        paths.setdefault(name, path)

    def settle():
        paths.update(pending)
        pending.clear()

    server = SimpleNamespace(
        models=lambda: Models("base", dict(paths)),
        load=load,
        unload=lambda name: settle() or paths.pop(name),
    )
    for name in ("chat-v2", "chat"):
        with pytest.raises(KeyboardInterrupt), changing(server) as changes:
            changes.point(name, "new")
        assert paths | pending == {"chat": "old"}


def test_a_dead_adapter_never_takes_the_stable_name(server, bundles):
    old, new = bundles
    adapterctl.deploy(old, server.url)
    server.calls.clear()
    server.fault = lambda route, body: (
        body.get("model") == versioned(new)[0] and server.completions("base", body["prompt"])
    )
    with left_as_it_was(server, adapterctl.RefusedError, "answers as the base"):
        adapterctl.deploy(new, server.url, replace=old)
    assert "chat" not in [name for _, name, _ in server.calls]


def test_an_undo_that_fails_says_what_is_left(server, bundles):
    server.fault = lambda route, body: (
        (500, "broke")
        if route.startswith("unload") or "help" in body.get("lora_name", "")
        else None
    )
    with pytest.raises(
        adapterctl.InputError, match=r"(?s)not as it was.*chat-\w+ could not be put"
    ):
        adapterctl.deploy(bundles[0], server.url)


def test_bfloat16_passes_and_still_shows_a_swap_and_a_faint_adapter(
    server, bundles, llama, tmp_path, out
):
    server.dtype, networks = torch.bfloat16, server.networks
    assert adapterctl.deploy(bundles[0], server.url).check.noise > 1e-3
    networks["chat"], networks["help"] = networks["help"], networks["chat"]
    with pytest.raises(adapterctl.RefusedError, match=r"(?s)chat answers as help-.*help answers"):
        adapterctl.verify_server(bundles[0], server.url)
    faint = llama.train(tmp_path / "faint").folder
    edit_tensors(faint / WEIGHTS, lambda found: {k: t / 100 for k, t in found.items()})
    adapterctl.export_vllm(faint, out)
    with left_as_it_was(server, adapterctl.InconclusiveError, "too little"):
        adapterctl.deploy(out, server.url)


def test_another_base_fails_every_name(server, bundles):
    adapterctl.deploy(bundles[0], server.url)
    for network in server.networks.values():
        network.get_output_embeddings().weight.data *= 2
    with pytest.raises(adapterctl.RefusedError) as caught:
        adapterctl.verify_server(bundles[0], server.url)
    assert len(caught.value.problems) == 5
    assert "The server's base is" in caught.value.problems[0]
    server.calls.clear()
    with pytest.raises(adapterctl.RefusedError, match="The server's base is"):
        adapterctl.deploy(bundles[1], server.url, replace=bundles[0])
    assert not [name for _, name, _ in server.calls if name]


def test_a_load_that_reaches_the_base_is_refused(server, bundles):
    """As on a CPU, once the last LoRA slot is filled."""

    def leak(route, body):
        is_reached = body.get("model") == "base" and server.paths
        return is_reached and server.completions(min(server.paths), body["prompt"])

    server.fault = leak
    with left_as_it_was(server, adapterctl.RefusedError, "The base answers as chat-.*restart"):
        adapterctl.deploy(bundles[0], server.url)


def test_a_bundle_with_probes_needs_no_base_and_may_lie_elsewhere(server, llama, tmp_path, out):
    base = shutil.copytree(llama.folder, tmp_path / "base")
    adapterctl.export_vllm(llama.train(tmp_path / "a").folder, out, base=base, with_probes=True)
    shutil.rmtree(base)
    with left_as_it_was(server, adapterctl.InputError, "--server-path"):
        adapterctl.deploy(out, server.url, server_path="/nowhere")
    mounted = shutil.copytree(out, tmp_path / "mounted")
    arguments = [str(out), "--server", server.url]
    done = CliRunner().invoke(verbs, ["deploy", *arguments, "--server-path", str(mounted)])
    assert "Loaded a-" in done.stdout
    assert Path(*server.paths.values()).parents[1] == mounted
    checked = CliRunner().invoke(verbs, ["verify", *arguments, "--json"])
    assert json.loads(checked.stdout)["names"][0]["strength"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("status", "said"), [(307, "never followed"), (401, "VLLM_API_KEY"), (200, "as vLLM does")]
)
def test_the_key_is_not_printed_and_follows_no_redirect(server, bundles, status, said):
    server.fault = lambda route, body: (status, f"You sent {KEY}")
    done = CliRunner().invoke(verbs, ["deploy", str(bundles[0]), "--server", server.url, "--json"])
    assert (done.exit_code, len(server.calls)) == (1, 1)
    assert said in done.stderr
    assert KEY not in done.output


def test_the_key_goes_to_no_proxy(server, bundles, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # A proxy would be asked for the whole address.
    monkeypatch.setenv("no_proxy", "")
    server.fault = lambda route, body: (500, "broke")
    with pytest.raises(adapterctl.InputError, match="answered 500"):
        adapterctl.verify_server(bundles[0], server.url)
    assert server.calls == [("models", None, f"Bearer {KEY}")]


def test_a_given_base_is_run_once_and_a_template_is_noted(
    server, bundles, llama, tmp_path, out, monkeypatch
):
    folder = llama.train(tmp_path / "a").folder
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    adapterctl.export_vllm(folder, out)
    with left_as_it_was(server, adapterctl.RefusedError, "keeps its template"):
        adapterctl.deploy(out, server.url, base=llama.folder, replace=bundles[0])
    [note] = adapterctl.deploy(out, server.url, base=llama.folder).check.notes
    assert "chat template of a-" in note
    monkeypatch.delattr("adapterctl.api.expectations.compute")
    assert adapterctl.verify_server(out, server.url, base=llama.folder).passed


def test_a_running_server_is_not_given_adapters_that_it_would_not_stop_for(
    server, bundles, llama, tmp_path, out
):
    folder = llama.train(tmp_path / "a").folder
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    adapterctl.export_vllm(folder, out)
    with left_as_it_was(server, adapterctl.RefusedError, "keeps its end token"):
        adapterctl.deploy(out, server.url, base=llama.folder, replace=bundles[0])


def test_a_password_in_the_address_is_refused_and_not_repeated(server, bundles):
    with pytest.raises(adapterctl.UsageError) as caught:
        adapterctl.verify_server(bundles[0], server.url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(caught.value)
    assert not server.calls


def test_a_weakened_adapter_is_refused_where_noise_would_hide_its_gap():
    random = np.random.default_rng(0)
    base, effect, *noises = random.normal(size=(4, 240)) * [[1], [0.2], [0.06], [0.06]]
    answers = {"base": base + noises[0], "a": base + 0.7 * effect + noises[1]}
    server = SimpleNamespace(logprobs=lambda name, prompts: answers[name])
    expected = Expectations([], list(base), {"a": list(base + effect)})
    check = Prover(server, "base", expected).check("a", "a")
    assert check.gap < check.limit
    assert (check.verdict, check.strength) == ("refuse", pytest.approx(0.7, abs=0.05))
