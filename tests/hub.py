"""A Hugging Face Hub on loopback that serves folders, and remembers what was downloaded."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {branch: folder}
        self.cards = {}  # name -> the head of a data set's README
        self.bytes_sent = 0
        self.pushed = {}  # name -> its files, and "private"
        self.gated = {}  # name -> the token that has access
        self.downloads = []  # (revision asked for, file), of whole files only


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api = re.fullmatch(
            r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", path
        )
        file = re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        name = (api or file or [None, None])[1]
        if path == "/api/whoami-v2":
            return self._send(200, b'{"name": "acme", "auth": {"accessToken": {"role": "write"}}}')
        if path.endswith("/additional_chat_templates"):
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        if name in self.server.pushed:
            private = self.server.pushed[name]["private"]
            return self._send(200, json.dumps({"id": name, "private": private}).encode())
        if name not in self.server.repositories:
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        branches = self.server.repositories[name]
        revision = (api[3] or "main") if api else file[2]
        folder = (branches | {commit_of(f): f for f in branches.values()}).get(revision)
        if folder is None:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        if file:
            return self._send_file(name, folder, revision, file[3])
        listing = [
            {"type": "file", "path": str(p.relative_to(folder)), "size": p.stat().st_size}
            | {"oid": commit_of(p)}
            for p in folder.rglob("*")
            if p.is_file()
        ]
        card = {"cardData": self.server.cards[name]} if name in self.server.cards else {}
        answer = listing if api[2] == "tree" else {"id": name, "sha": commit_of(folder), **card}
        return self._send(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def do_POST(self):
        lines = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        asked, answer = json.loads(lines[0]), {}
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            self.server.pushed.setdefault(name, {"private": private})
            answer = {"url": f"{self.server.url}/{name}"}
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": file["path"]} | plain for file in asked["files"]]}
        elif "/commit/" in self.path:
            name = "/".join(self.path.split("/")[3:5])
            files = (json.loads(line)["value"] for line in lines[1:])
            self.server.pushed[name] |= {f["path"]: base64.b64decode(f["content"]) for f in files}
            answer = {
                "commitUrl": f"{self.server.url}/{name}/commit/{'0' * 40}",
                "commitOid": "0" * 40,
            }
        self._send(200, json.dumps(answer).encode())

    def _send_file(self, name, folder, revision, file):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.server.gated.get(name, token) != token:
            return self._send(403 if token else 401, headers={"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit_of(folder), "ETag": commit_of(folder / file)}
        if not (folder / file).is_file():
            return self._send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            with (folder / file).open("rb") as content:
                content.seek(int(span[1]))
                return self._send(206, content.read(int(span[2]) + 1 - int(span[1])), headers)
        if self.command == "HEAD":
            return self._send(
                200, b"", headers | {"Content-Length": (folder / file).stat().st_size}
            )
        self.server.downloads.append((revision, file))
        return self._send(200, (folder / file).read_bytes(), headers)

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass
