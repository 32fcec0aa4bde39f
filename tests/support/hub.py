"""A loopback server that speaks the Hub's protocol to the real huggingface_hub client.

It keeps repositories in memory. Small files go inline and large ones through LFS; Xet is off.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_" + "t" * 34

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = [
    ("POST", r"/api/repos/create", "create"),
    ("POST", r"/api/validate-yaml", "validate"),
    ("GET", rf"/api/models/{_REPO}(/revision/(?P<revision>[^/]+))?", "info"),
    ("GET", rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)", "tree"),
    ("GET", rf"/api/models/{_REPO}/refs", "refs"),
    ("POST", rf"/api/models/{_REPO}/preupload/(?P<revision>[^/]+)", "preupload"),
    ("POST", rf"/api/models/{_REPO}/commit/(?P<revision>[^/]+)", "commit"),
    ("POST", rf"/api/models/{_REPO}/tag/(?P<revision>[^/]+)", "tag"),
    ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", "batch"),
    ("PUT", r"/lfs/(?P<oid>\w+)", "store"),
    ("GET", rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)", "resolve"),
]


class RefusalError(Exception):
    def __init__(self, status, code=None, headers=(), **body):
        self.status, self.body = status, {"error": "refused"} | body
        self.headers = dict(headers) | ({"X-Error-Code": code} if code else {})


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".tensors", ".data", ".pt"))


def oid(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)  # Each one's files, oldest first.
    tags: dict = field(default_factory=dict)

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        sha = hashlib.sha1(repr([list(self.commits), files]).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def resolve(self, revision):
        sha = self.head if revision in (None, "main") else self.tags.get(revision, revision)
        if sha not in self.commits:
            raise RefusalError(404, "RevisionNotFound")
        return sha


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.objects = {}, {}
        self.fetched, self.received = set(), b""
        self.before = {}  # Functions to call before a request, by its handler's name.
        self.corrupt = set()  # Files that arrive with the right size and wrong bytes.
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = self.machine(folder / "machine")

    def machine(self, folder):
        """The environment of a machine with a registry and caches of its own."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(folder / "hf" / "hub"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": TOKEN,
            "ADAPTERCTL_HOME": str(folder / "registry"),
        }

    def publish(self, name, folder, under="", **settings):
        repo = self.repos.setdefault(name, Repo(**settings))
        paths = (path for path in folder.rglob("*") if path.is_file())
        return repo.commit(
            {under + p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        )


@contextmanager
def serving(folder):
    with Hub(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body, self.sent = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        self.server.received += self.body
        try:
            status, answer = 200, self.route()
        except RefusalError as refusal:
            status, answer, self.sent = refusal.status, refusal.body, refusal.headers
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (self.sent | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass

    def route(self):
        path, method = urlsplit(self.path).path, self.command.replace("HEAD", "GET")
        found = ((re.fullmatch(p, path), name) for m, p, name in _ROUTES if m == method)
        match, name = next(((m, name) for m, name in found if m), (None, None))
        if match is None:
            raise RefusalError(404)
        self.server.before.get(name, lambda: None)()
        arguments = {key: value and unquote(value) for key, value in match.groupdict().items()}
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if method == "POST" and not signed_in:
            raise RefusalError(401)
        if "repo" in arguments:
            self.name = arguments["repo"]
            arguments["repo"] = repo = self.server.repos.get(self.name)
            if repo is None or (repo.private and not signed_in):
                raise RefusalError(404 if signed_in else 401, "RepoNotFound")
        if "revision" in arguments:
            arguments["revision"] = repo.resolve(arguments["revision"])
        return getattr(self, name)(**arguments)

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        url = f"{self.server.url}/{name}"
        if name in self.server.repos:
            raise RefusalError(409, url=url)
        self.server.repos[name] = Repo(private=asked.get("visibility") == "private")
        self.server.repos[name].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        return {"url": url}

    def validate(self):
        base = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1]).get("base_model")
        if base and not re.fullmatch(r"([\w.-]+/)?[\w.-]+", base):
            raise RefusalError(400)
        return {"warnings": [], "errors": []}

    def info(self, repo, revision):
        siblings = [{"rfilename": name} for name in repo.commits[revision]]
        return {"id": self.name, "sha": revision, "private": repo.private, "siblings": siblings}

    def tree(self, repo, revision):
        def entry(name, data):
            found = {"type": "file", "path": name, "size": len(data), "oid": oid("", data)}
            lfs = {"oid": oid(name, data), "size": len(data), "pointerSize": 130}
            return found | ({"lfs": lfs} if is_large(name) else {})

        return [entry(*file) for file in repo.commits[revision].items()]

    def refs(self, repo):
        tags = [
            {"name": n, "ref": f"refs/tags/{n}", "targetCommit": c} for n, c in repo.tags.items()
        ]
        return {"branches": [], "converts": [], "tags": tags}

    def preupload(self, repo, revision):
        held, names = repo.commits[revision], [f["path"] for f in json.loads(self.body)["files"]]
        ignored = held.get(".gitignore", b"").decode().split()
        return {
            "files": [
                {
                    "path": name,
                    "uploadMode": "lfs" if is_large(name) else "regular",
                    "shouldIgnore": any(fnmatch(name, pattern) for pattern in ignored),
                    "oid": oid(name, held[name]) if name in held else None,
                }
                for name in names
            ]
        }

    def batch(self, repo):
        return {
            "objects": [
                found | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{found['oid']}"}}}
                for found in json.loads(self.body)["objects"]
            ]
        }

    def store(self, oid):
        assert hashlib.sha256(self.body).hexdigest() == oid
        self.server.objects[oid] = self.body
        return {}

    def commit(self, repo, revision):
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != repo.head:
                    raise RefusalError(412)
                case "file", value:
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    files[value["path"]] = self.server.objects[value["oid"]]
                case "deletedFile", value:
                    del files[value["path"]]
        sha = repo.commit(files)
        return {"commitUrl": f"{self.server.url}/{self.name}/commit/{sha}", "commitOid": sha}

    def tag(self, repo, revision):
        if (name := json.loads(self.body)["tag"]) in repo.tags:
            raise RefusalError(409)
        repo.tags[name] = revision
        return {}

    def resolve(self, repo, revision, file):
        if repo.gated:
            raise RefusalError(403, "GatedRepo")
        if (data := repo.commits[revision].get(file)) is None:
            raise RefusalError(404, "EntryNotFound", {"X-Repo-Commit": revision})
        self.sent = {"X-Repo-Commit": revision, "ETag": oid(file, data)}
        self.server.fetched.add(f"{self.name}/{file}")
        return data[:-1] + bytes([data[-1] ^ 1]) if file in self.server.corrupt else data
