"""Enough of the Hub's HTTP API, on loopback, for the real client to create, upload and download."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

WRITE_TOKEN, READ_TOKEN = "hf_writeTokenOfTheTestServer", "hf_readTokenOfTheTestServer"
LICENSES = ["apache-2.0", "mit", "cc-by-4.0", "cc-by-nc-4.0", "openrail++", "other", "unknown"]  # some of the Hub's
HUB_ID = re.compile(r"([\w.-]+/)?[\w.-]+")
FULL = "Private repository storage limit reached"


def card_errors(card):
    header = re.match(r"\s*---\n(.*?)\n---", card, re.S)
    data = yaml.safe_load(header[1]) if header else {}
    errors = []
    if data.get("license", "unknown") not in LICENSES:
        errors.append(f'"license" must be one of {LICENSES}')
    ids = [*data.get("datasets", []), data.get("base_model", "none")]
    ids += [result["dataset"]["type"] for model in data.get("model-index", []) for result in model["results"]]
    return errors + [f"{name!r} is not a valid id" for name in ids if not HUB_ID.fullmatch(name)]


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    quota: float = float("inf")  # bytes of weights, over the whole history
    large: dict = field(default_factory=dict)  # SHA-256: first name and size. As on the Hub, they outlive their commits

    @property
    def used(self):
        return sum(size for _, size in self.large.values())

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, changes):
        files = {name: data for name, data in (self.files | changes).items() if data is not None}
        self.commits[hashlib.sha1(repr((self.head, files.keys())).encode()).hexdigest()] = files
        for name, data in changes.items():
            if data is not None and name.endswith(".safetensors"):
                self.large.setdefault(hashlib.sha256(data).hexdigest(), (name, len(data)))
        return self.head

    def squash(self):
        self.commit({})
        self.commits = {self.head: self.files}

    def erase(self, oids):
        for files in self.commits.values():
            files.update({name: b"" for name, data in files.items() if hashlib.sha256(data).hexdigest() in oids})
        self.large = {oid: entry for oid, entry in self.large.items() if oid not in oids}


def tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if name.endswith(".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.requests.append(f"{self.command} {path}")
        for word, faults in hub.faults.items():
            if word in path and faults:
                fault = faults.pop(0)
                if not callable(fault):
                    return self.connection.close() if fault == "drop" else self.reply({"error": "injected"}, fault)
                deadline = time.monotonic() + 60
                while not fault() and time.monotonic() < deadline:
                    time.sleep(0.01)
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        if path == "/api/validate-yaml":
            errors = [{"message": error} for error in card_errors(json.loads(body)["content"])]
            return self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)
        if self.command == "POST" and token != WRITE_TOKEN:
            return self.reply({"error": "no write access"}, 403 if token == READ_TOKEN else 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, Repository(bool(asked.get("private")) or asked.get("visibility") == "private"))
            return self.reply({"url": f"{hub.url}/{name}"}, status)

        match = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w.-]+?)(?:\.git)?(?:/([\w-]+)/?([^/]+)?/?(.*))?", path)
        name, action, revision, rest = match.groups() if match else (None,) * 4
        repo = hub.repos.get(name)
        if repo is None or (repo.private and token not in (WRITE_TOKEN, READ_TOKEN)):
            return self.reply({"error": "no such repo"}, 404, X_Error_Code="RepoNotFound")
        if action == "super-squash":
            return self.reply(repo.squash() or {})
        if action == "lfs-files" and revision == "batch":
            return self.reply(repo.erase(json.loads(body)["deletions"]["sha"]) or {})
        if action == "lfs-files":
            common = {"oid": "0" * 40, "pushedAt": "2026-01-01T00:00:00.000Z"}
            listed = repo.large.items()
            return self.reply([common | {"fileOid": oid, "filename": f, "size": size} for oid, (f, size) in listed])
        if action == "preupload":
            modes = {True: "lfs", False: "regular"}
            paths = [file["path"] for file in json.loads(body)["files"]]
            files = [{"path": p, "uploadMode": modes[p.endswith(".safetensors")], "shouldIgnore": False} for p in paths]
            return self.reply({"files": files})
        if action == "info":
            blobs = json.loads(body)["objects"]
            if repo.used + sum(blob["size"] for blob in blobs) > repo.quota:
                return self.reply({"error": FULL}, 403, X_Error_Message=FULL)
            upload = [{**blob, "actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}} for blob in blobs]
            return self.reply({"objects": upload})
        if action == "commit":
            read = {
                "file": lambda value: base64.b64decode(value["content"]),
                "lfsFile": lambda value: hub.blobs[value["oid"]],
                "deletedFile": lambda value: None,
            }
            header, *lines = (json.loads(line) for line in body.splitlines())
            if header["value"].get("parentCommit", repo.head) != repo.head:
                return self.reply({"error": "a commit has happened since"}, 412)
            sha = repo.commit({line["value"]["path"]: read[line["key"]](line["value"]) for line in lines})
            return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{sha}", "commitOid": sha})

        sha = repo.head if revision in (None, "main") else revision
        if sha not in repo.commits:
            return self.reply({"error": "no such revision"}, 404, X_Error_Code="RevisionNotFound")
        files = repo.commits[sha]
        if action == "tree":
            return self.reply([tree_entry(*file) for file in files.items()])
        if action != "resolve":
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": name, "sha": sha, "private": repo.private, "siblings": siblings})
        if rest not in files:
            return self.reply({"error": "no such file"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        return self.reply(files[rest], ETag=f'"{hashlib.sha1(files[rest]).hexdigest()}"', X_Repo_Commit=sha)

    do_GET = do_HEAD = do_POST = do_PUT = serve


class Hub(ThreadingHTTPServer):
    """`faults` maps a word of a path to what its next requests meet: a status, "drop", or a condition to wait for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.requests = {}, {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()
