"""Shards on loopback: at plain URLs, and as a data set of the Hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, sent=None, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data), "X_Repo_Commit": COMMIT}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[:sent])

    def send_file(self, name):
        content = self.server.files.get(name)
        if content is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        sent = self.server.cuts[name].pop() if self.command == "GET" and self.server.cuts.get(name) else None
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
            return self.reply(content[start : end + 1], 206, sent, Content_Range=f"bytes {start}-{end}/{len(content)}")
        return self.reply(content, 200, sent, Accept_Ranges="bytes", ETag=f'"{name}"')

    def serve(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(name.encode()).hexdigest()}
            for name, content in self.server.files.items()
        ]
        if not path.startswith("/api/"):
            return self.send_file(path.rpartition("/")[2])
        if "/paths-info/" in path:
            return self.reply([entry for entry in entries if entry["path"] in parse_qs(body)["paths"]])
        if re.search(r"/tree/\w+/.", path):
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        if "/tree/" in path:
            return self.reply(entries)
        return self.reply(
            {"id": "me/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in self.server.files]}
        )

    do_GET = do_HEAD = do_POST = serve


class ShardServer(ThreadingHTTPServer):
    """`cuts` has, for a file, the numbers of bytes after which its next downloads break off."""

    request_queue_size = 64

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.cuts = files, {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Readers hang up when they have seen enough."""
