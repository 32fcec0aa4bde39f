"""A bundle's lock and probes, a server's replies, a GGUF file read back, and --weights."""

import gzip
import json
import shutil
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example
from hypothesis import strategies as st

import adapterctl
from adapterctl import InputError
from adapterctl.checkpoints.checkpoint import open_checkpoint
from adapterctl.checkpoints.layout import Role, layout_of
from adapterctl.cli.group import verbs
from adapterctl.exporters import gguf
from adapterctl.exporters.vllm.bundle import Lock, read_lock
from adapterctl.serving import client
from adapterctl.serving.probes import Expectations, read_expectations
from adapterctl.serving.proof import Prover
from tests.support.files import Matrices, tensors_of
from tests.support.fuzzing import capped, damaged, damaged_json, fuzz, survives

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SERVED = {"name": "a-v1", "stable_name": "a", "version": "a:1", "digest": "0" * 64, "rank": 4}
LOCK = {
    "format": 1,
    "base": {"fingerprint": "1" * 64},
    "trained_on": {"kind": "nf4"},
    "adapters": [SERVED | {"chat_template": None}],
}
PROBES = {"prompts": [[1, 2, 3]], "base": [-1.0, -2.0], "adapters": {"a": [-1.5, -1.0]}}
MODELS = {"data": [{"id": "base", "parent": None}, {"id": "a", "root": "/a", "parent": "base"}]}
COMPLETION = {"choices": [{"logprobs": {"token_logprobs": [None, -1.5, -1, -0.2]}}]}


@fuzz(text=damaged_json(LOCK))
@example(text=json.dumps(LOCK | {"adapters": []}).encode())
@example(text=json.dumps(LOCK | {"adapters": LOCK["adapters"] * 2}).encode())
def test_a_lock_is_refused_or_has_distinct_names(text, tmp_path):
    (path := tmp_path / "bundle.lock").write_bytes(text)
    if isinstance(lock := survives(read_lock, path, naming=path), Lock):
        assert 0 < len(lock.names) == len(set(lock.names))


@fuzz(text=damaged_json(PROBES))
@example(text=json.dumps(PROBES | {"adapters": {"a": [-1, -1], "b": []}}).encode())
@example(text=json.dumps({"prompts": [], "base": [], "adapters": {"a": []}}).encode())
@example(text=json.dumps(PROBES | {"base": [float("nan"), -1e308]}).encode())
def test_probes_are_refused_or_give_finite_figures(text, tmp_path):
    (path := tmp_path / "probes.json").write_bytes(text)
    if isinstance(found := survives(read_expectations, path, ["a"], naming=path), Expectations):
        server = SimpleNamespace(logprobs=lambda name, prompts: found.base)
        check = Prover(server, "base", found).check("a", "a")
        assert check.verdict != "pass"
        assert np.isfinite([check.effect, check.gap, check.limit]).all()


class Canned(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def respond(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.wfile.write(self.server.reply)

    do_GET = do_POST = respond  # noqa: N815


@pytest.fixture(scope="module")
def answering():
    """A client of a loopback server that sends these bytes, whatever it is asked."""
    with (
        HTTPServer(("127.0.0.1", 0), Canned) as mock,
        client.connect(f"http://127.0.0.1:{mock.server_port}") as server,
    ):
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield lambda reply: setattr(mock, "reply", reply) or server
        mock.shutdown()


def replies(value):
    whole = damaged(http(json.dumps(value).encode()), within=40)
    return st.builds(http, damaged_json(value), st.sampled_from([200] * 5 + [404, 500])) | whole


def http(body, status=200, header=b"Content-Type: application/json"):
    return b"HTTP/1.0 %d OK\r\n%b\r\n\r\n%b" % (status, header, body)


@fuzz(reply=replies(MODELS))
@example(reply=http(b"[" * 100_000))
def test_a_list_of_models_is_refused_or_is_text(answering, reply):
    server = answering(reply)
    if isinstance(found := survives(server.models, naming=server.address), client.Models):
        assert {type(t) for t in (found.base, *found.adapters, *found.adapters.values())} == {str}


@fuzz(reply=replies(COMPLETION))
@example(reply=http(json.dumps(COMPLETION).replace("-1.5", "NaN").encode()))
@example(reply=http(json.dumps(COMPLETION).replace("-1.5", "9" * 400).encode()))
def test_log_probabilities_are_refused_or_are_finite(answering, reply):
    server = answering(reply)
    if isinstance(
        found := survives(server.logprobs, "a", [[1, 2, 3]], naming=server.address), list
    ):
        assert np.isfinite(np.square(found)).tolist() == [True, True]


def test_a_reply_has_a_size_and_a_time_and_is_never_unpacked(answering, monkeypatch):
    body = json.dumps(MODELS).encode()
    assert answering(http(body)).models().adapters == {"a": "/a"}
    with pytest.raises(InputError, match="as vLLM does"):
        answering(http(gzip.compress(body), header=b"Content-Encoding: gzip")).models()
    monkeypatch.setattr(client, "_ANSWER_SECONDS", -1)
    with pytest.raises(InputError, match="took over"):
        answering(http(body)).models()
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 50)
    with pytest.raises(InputError, match="over 50 bytes"):
        answering(http(body)).models()


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    """A GGUF adapter's bytes, and what it takes to read them."""
    root, base = tmp_path_factory.mktemp("gguf"), open_checkpoint(tiny("llama").folder)
    adapterctl.export_gguf(tiny("llama").train(root / "adapter").folder, root / "out")
    layout = layout_of(base, Role("CAUSAL_LM"), (), False)
    return (root / "out" / gguf.FILE).read_bytes(), layout, base.config


@fuzz(data=st.data())
def test_a_gguf_file_is_refused_or_read_in_full(exported, data, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(data.draw(damaged(exported[0], within=1600)))
    if isinstance(found := survives(gguf.read, path, *exported[1:], naming=path), tuple):
        assert len(found[1]) == int.from_bytes(path.read_bytes()[8:16], "little")


def test_an_endless_array_in_a_gguf_file_is_not_followed(exported, tmp_path):
    field = struct.pack("<Q1sIIQ", 1, b"x", 9, 0, 2**60)  # An array of bytes, called x.
    (path := tmp_path / "a.gguf").write_bytes(exported[0][:24] + field)
    assert "header" in str(survives(gguf.read, path, *exported[1:], naming=path))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    matrices = Matrices(root / "base", shapes=((12, 10),))
    for rank in (2, 3):
        matrices.adapter(root / f"r{rank}", 0.05, rank, rank)
    return [str(root / "r2"), str(root / "r3")]


NUMBERS = st.floats().map(repr) | st.integers(-60, 60).map("1e{}".format) | st.text(max_size=3)
WAYS = ([], ["--rank=2"], ["--energy=1"], ["--method=ties"], ["--method=dare", "--energy=0.9"])


@fuzz(text=st.builds("{},{}".format, NUMBERS, st.just("1") | NUMBERS), way=st.sampled_from(WAYS))
@example(text="1e25,1", way=WAYS[3])
@example(text="1e39,1", way=WAYS[4])
def test_weights_are_refused_or_give_a_finite_sum(pair, text, way, out):
    shutil.rmtree(out, ignore_errors=True)
    with capped():
        arguments = ["combine", *pair, f"--weights={text}", *way, "-o", str(out)]
        done = CliRunner().invoke(verbs, arguments, catch_exceptions=False)
    if done.exit_code:
        assert "weight" in done.stderr
        assert not out.exists()
    else:
        assert all(tensor.isfinite().all() for tensor in tensors_of(out).values())
