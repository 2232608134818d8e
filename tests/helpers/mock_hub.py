"""A Hub on loopback that can be written to, through LFS, and that fails on request.

Like the real one, it checks tokens and hashes, applies a commit whole or not at all, and honours `parentCommit`.
A pull request is a ref of its own, and merging it applies its changes to whatever its branch holds by then.
"""

import base64
import hashlib
import ipaddress
import json
import os
import re
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import huggingface_hub
import yaml
from huggingface_hub import constants

TOKEN, READ_TOKEN, SIGNATURE = "hf_notARealWriteToken", "hf_notARealReadToken", "notARealSignature"
PART_BYTES = 100_000
"""Larger files are uploaded in parts."""
_DATE = "2026-01-01T00:00:00.000Z"
_REPO = r"([\w.-]+/[\w.-]+)"


class Refusal(Exception):
    def __init__(self, status, message="", **headers):
        self.reply = status, {"error": message}, {key.replace("_", "-"): value for key, value in headers.items()}


@dataclass
class PullRequest:
    title: str
    branch: str
    base: str
    author: str = "me"
    status: str = "open"


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    pull_requests: list = field(default_factory=list)
    takes_pull_requests: bool = True
    history: list = field(default_factory=list)
    """Each ref as it moved, with the files that it held then."""

    def commit(self, files, ref="main"):
        self.refs[ref] = sha = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[sha] = files
        self.history.append((ref, files))
        return sha

    def resolve(self, revision="main"):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise Refusal(404, X_Error_Code="RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


class MockHub:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.repos, self.objects, self.parts = {}, {}, {}
        self.requests, self.stored = [], []
        """Each "METHOD path", and the hash of each object as it arrived."""
        self.commit_sizes = []
        self.faults = {}
        """By a pattern of requests, what the next of them meet: a status, "cut", "lost" or a function."""

    def add(self, name, files=None, private=False):
        self.repos[name] = repo = Repo(private)
        repo.commit({".gitattributes": b"*.safetensors filter=lfs\n"} | (files or {}))
        return repo

    @property
    def writes(self):
        return [request for request in self.requests if not request.startswith(("GET", "HEAD"))]

    def environment(self, home):
        """For another process."""
        return environment_for(self.endpoint, home)

    def answer(self, method, path, query, token, body):
        routes = {
            "PUT /storage/(\\w+)(?:/(\\d+))?": self._store,
            "POST /storage/(\\w+)": self._join,
            "GET /api/whoami-v2": self._whoami,
            "POST /api/validate-yaml": self._validate,
            "POST /api/repos/create": self._create,
            f"GET /api/models/{_REPO}(?:/revision/(.+))?": self._info,
            f"GET /api/models/{_REPO}/tree/(.+)": self._tree,
            f"GET /api/models/{_REPO}/auth-check/write": lambda *_: {},
            f"GET /api/models/{_REPO}/discussions": self._discussions,
            f"POST /api/models/{_REPO}/discussions/(\\d+)/(title|status|merge)": self._change_discussion,
            f"POST /api/models/{_REPO}/branch/(.+)": self._branch,
            f"POST /api/models/{_REPO}/preupload/(.+)": self._preupload,
            f"POST /api/models/{_REPO}/commit/(.+)": self._commit,
            f"POST /{_REPO}\\.git/info/lfs/objects/batch": self._batch,
            f"(?:GET|HEAD) /{_REPO}/resolve/([^/]+)/(.+)": self._download,
        }
        if path.startswith("/storage/"):
            assert query == f"signature={SIGNATURE}" and token is None
        elif token not in (TOKEN, READ_TOKEN):
            raise Refusal(401, X_Error_Message="Invalid credentials in Authorization header")
        elif token == READ_TOKEN and (method == "POST" or path.endswith("/write")):
            raise Refusal(403, "You don't have the rights")
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, f"{method} {path}"):
                request = {"token": token, "query": query, "body": body}
                reply = route(request, *(x and unquote(x) for x in found.groups()))
                return reply if isinstance(reply, tuple) else (200, reply, {})
        raise Refusal(400, f"The mock has no {method} {path}")

    def _repo(self, name):
        if name not in self.repos:
            raise Refusal(404, X_Error_Code="RepoNotFound")
        return self.repos[name]

    def _whoami(self, request):
        return {"name": "me", "auth": {"accessToken": {"role": "write" if request["token"] == TOKEN else "read"}}}

    def _validate(self, request):
        header = re.match("---\n(.*?)\n---\n", json.loads(request["body"])["content"], re.DOTALL)
        if header and yaml.safe_load(header[1]).get("license") == "unheard-of":
            return 400, {"errors": [{"message": '"license" must be one of the known ones'}]}, {}
        return {}

    def _create(self, request):
        asked = json.loads(request["body"])
        name = f"{asked['organization']}/{asked['name']}"
        if not (existed := name in self.repos):
            self.add(name, private=asked.get("visibility") == "private")
        return 409 if existed else 200, {"url": f"{self.endpoint}/{name}"}, {}

    def _info(self, _, name, revision):
        repo, revision = self._repo(name), revision or "main"
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        return {"id": name, "sha": repo.resolve(revision), "private": repo.private, "siblings": siblings}

    def _tree(self, _, name, revision):
        def entry(path, data):
            lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
            own = {"lfs": lfs, "oid": blob_id(repr(lfs).encode())} if is_large(path) else {"oid": blob_id(data)}
            return {"type": "file", "path": path, "size": len(data)} | own

        return [entry(*file) for file in self._repo(name).files(revision).items()]

    def _download(self, _, name, revision, path):
        repo = self._repo(name)
        headers = {"X-Repo-Commit": repo.resolve(revision)}
        if (data := repo.files(revision).get(path)) is None:
            raise Refusal(404, X_Error_Code="EntryNotFound", **headers)
        return 200, data, headers | {"ETag": blob_id(data)}

    def _discussions(self, request, name):
        asked = dict(parse_qsl(request["query"]))
        common = {"isPullRequest": True, "createdAt": _DATE, "repo": {"name": name, "type": "model"}}
        listed = [
            common | {"num": i, "title": x.title, "status": x.status, "author": {"name": x.author}}
            for i, x in enumerate(self._repo(name).pull_requests, 1)
            if x.status == asked["status"] and x.author == asked.get("author", x.author)
        ]
        return {"count": len(listed), "start": 0, "discussions": listed}

    def _change_discussion(self, request, name, number, part):
        repo = self._repo(name)
        pull, event = repo.pull_requests[int(number) - 1], {"id": "1", "type": f"{part}-change", "createdAt": _DATE}
        if pull.status != "open":
            raise Refusal(400, f"It is {pull.status}")
        if part == "merge":
            base, ours, theirs = map(repo.files, (pull.base, f"refs/pr/{number}", pull.branch))
            changed = {x: ours.get(x) for x in base | ours if ours.get(x) != base.get(x)}
            if any(theirs.get(x) not in (base.get(x), data) for x, data in changed.items()):
                raise Refusal(409, "It has conflicts")
            repo.commit({x: data for x, data in (theirs | changed).items() if data is not None}, pull.branch)
            pull.status = "merged"
            return {}
        old, new = getattr(pull, part), json.loads(request["body"])[part]
        if not 3 <= len(new) <= 200:
            raise Refusal(400, "A title has 3 to 200 characters")
        setattr(pull, part, new)
        return {f"new{part.title()}": event | {"data": {"from": old, "to": new, "status": pull.status}}}

    def _branch(self, request, name, branch):
        repo = self._repo(name)
        if branch in repo.refs:
            raise Refusal(409, "The branch exists")
        repo.refs[branch] = repo.resolve(json.loads(request["body"]).get("startingPoint", "main"))
        repo.history.append((branch, repo.files(branch)))
        return {}

    def _preupload(self, request, name, revision):
        asked, held = json.loads(request["body"]), self._repo(name).files(revision)
        ignored = asked.get("gitIgnore", held.get(".gitignore", b"").decode()).split()
        return {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if is_large(path) else "regular",
                    "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                }
                for path in (file["path"] for file in asked["files"])
            ]
        }

    def _batch(self, request, name):
        def actions(oid, size):
            upload = {"href": f"{self.endpoint}/storage/{oid}?signature={SIGNATURE}"}
            if size > PART_BYTES:
                parts = {str(i + 1): upload["href"].replace("?", f"/{i}?") for i in range(-(-size // PART_BYTES))}
                upload["header"] = parts | {"chunk_size": str(PART_BYTES)}
            return {} if oid in self.objects else {"actions": {"upload": upload}}

        self._repo(name)
        return {"objects": [x | actions(**x) for x in json.loads(request["body"])["objects"]]}

    def _store(self, request, oid, part=None):
        if part is not None:
            self.parts[oid, int(part)] = request["body"]
        elif hashlib.sha256(request["body"]).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        else:
            self.objects[oid] = request["body"]
            self.stored.append(oid)
        return 200, b"", {"ETag": "part"}

    def _join(self, request, oid):
        count = len(json.loads(request["body"])["parts"])
        return self._store({"body": b"".join(self.parts[oid, i] for i in range(count))}, oid)

    def _commit(self, request, name, revision):
        repo = self._repo(name)
        header, *lines = map(json.loads, request["body"].splitlines())
        files = dict(repo.files(revision))
        if header["value"].get("parentCommit") not in (None, repo.resolve(revision)):
            raise Refusal(412, "A commit has happened since")
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in self.objects:
                files[value["path"]] = self.objects[value["oid"]]
            elif kind != "deletedFile" or files.pop(value["path"], None) is None:
                raise Refusal(400, f"Cannot apply {kind} to {value['path']}")
        reply = {}
        if "create_pr=1" in request["query"]:
            if not repo.takes_pull_requests:
                raise Refusal(403, "Discussions are disabled for this repo")
            repo.pull_requests.append(PullRequest(header["value"]["summary"], revision, repo.resolve(revision)))
            revision = f"refs/pr/{len(repo.pull_requests)}"
            reply["pullRequestUrl"] = f"{self.endpoint}/{name}/discussions/{len(repo.pull_requests)}"
        sha = repo.commit(files, revision)
        self.commit_sizes.append(len(lines))
        return reply | {"commitOid": sha, "commitUrl": f"{self.endpoint}/{name}/commit/{sha}"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (path, _, query) = self.server.hub, self.path.partition("?")
        with self.server.lock:
            hub.requests.append(request := f"{self.command} {path}")
            fault = next((x.pop(0) for pattern, x in hub.faults.items() if x and re.search(pattern, request)), None)
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length // 2 if fault == "cut" else length)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        try:
            fault = fault() if callable(fault) else fault
            if isinstance(fault, int):
                return self._reply(fault, b"<html>Not now</html>", {"Content-Type": "text/html"})
            if fault != "cut" and len(body) == length:
                with self.server.lock:
                    reply = hub.answer(self.command, path, query, token, body)
                if fault != "lost":
                    self._reply(*reply)
        except Refusal as refusal:
            self._reply(*refusal.reply)

    do_HEAD = do_POST = do_PUT = do_GET

    def _reply(self, status, body, headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # with the default of 5, parallel uploads wait for a second


def require_loopback(host):
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return
    raise SystemExit(f"A test was about to reach {host}.")  # no Exception, so that no retry can swallow it


def environment_for(endpoint, home):
    require_loopback(urlsplit(endpoint).hostname)
    kept = {key: x for key, x in os.environ.items() if not re.match("HF_|HUGGING|.*_proxy$", key, re.IGNORECASE)}
    return kept | {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN}


@contextmanager
def only_hub(monkeypatch, server, home):
    """Serve, and leave this process no other Hub, no other host, no Xet and no token of the user's."""
    endpoint = f"http://127.0.0.1:{server.server_port}"
    environment = environment_for(endpoint, home)
    for key in os.environ.keys() - environment.keys():
        monkeypatch.delenv(key)
    for key, value in environment.items() - os.environ.items():
        monkeypatch.setenv(key, value)
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }
    for key, value in settings.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setattr(huggingface_hub.list_repo_tree.__self__, "endpoint", endpoint)
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *x, **y: require_loopback(host) or look_up(host, *x, **y))
    huggingface_hub.close_session()  # an open one may know a proxy
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        huggingface_hub.close_session()


@contextmanager
def mock_hub(monkeypatch, home):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.hub, server.lock = MockHub(server.server_port), threading.Lock()
        with only_hub(monkeypatch, server, home):
            yield server.hub
