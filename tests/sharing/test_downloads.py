"""The real huggingface_hub client, against a loopback server that serves folders."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.files import contents, edit_json, read_json, run_cli
from tests.support.zoo import Tiny

COMMIT = "c0ffee" * 6 + "beef"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        _, name, *rest = parts[2:] if is_api else parts
        folder = self.server.root / name
        if name == "gated":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if not folder.is_dir():
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if rest[1:2] not in ([], ["main"], [COMMIT]):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if not is_api:
            self.server.fetched.add(file := "/".join(rest[2:]))
            data = (folder / file).read_bytes()
            return self.reply(200, data, {"ETag": hashlib.sha1(data).hexdigest()})
        files = {file: (folder / file).read_bytes() for file in contents(folder)}
        answer = {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
        if rest[:1] == ["tree"]:
            answer = [
                {
                    "type": "file",
                    "path": file,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for file, data in files.items()
            ]
        return self.reply(200, json.dumps(answer).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.fetched = tmp_path / "hub", set()
    server.base = Tiny("llama", server.root / "base", save={"max_shard_size": "30KB"})
    server.adapter = server.base.train(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="org/base")
    server.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched_and_the_commit_is_recorded(hub, tmp_path, out):
    needed = contents(hub.base.folder).keys()
    (hub.base.folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors"):
        (hub.base.folder / name).write_text("large")
    done = run_cli("merge", hub.adapter.folder, "-o", out, env=hub.env)
    assert (done.returncode, done.stderr) == (0, "")
    assert hub.fetched == needed
    hub.base.assert_behaves_like(out, hub.adapter)
    base = read_json(out / ".adapterctl" / "receipt.json")["base"]
    assert (base["repository"], base["revision"]) == ("org/base", COMMIT)

    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    assert (
        run_cli("merge", hub.adapter.folder, "-o", tmp_path / "again", env=offline).returncode == 0
    )
    assert contents(tmp_path / "again") == contents(out)


def test_an_adapter_comes_from_the_hub_too(hub, out):
    shutil.copytree(hub.adapter.folder, hub.root / "tuned")
    (hub.root / "tuned" / "optimizer.pt").write_text("large")
    assert run_cli("merge", f"hf://org/tuned@{COMMIT}", "-o", out, env=hub.env).returncode == 0
    assert "optimizer.pt" not in hub.fetched
    hub.base.assert_behaves_like(out, hub.adapter)


@pytest.mark.parametrize(
    ("base", "env", "cause"),
    [
        ("org/absent", {}, "neither a folder here nor a repository"),
        ("org/gated", {}, "is gated"),
        ("org/base@v9", {}, "no revision v9"),
        ("org/base", {"HF_HUB_OFFLINE": "1"}, "offline"),
    ],
)
def test_failures_name_their_cause(base, env, cause, hub, out):
    done = run_cli("merge", hub.adapter.folder, "--base", base, "-o", out, env=hub.env | env)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
