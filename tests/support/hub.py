"""A stand-in for the part of the Hub's API that pushing and downloading use, on this machine."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_stand_in"
COMMIT = "1" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length") or 0)), self.path.partition("?")[0]
        if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path):
            return self._serve_file(*found.groups())
        is_allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}" or path.startswith("/storage/")
        status, answer = self._answer(path, body) if is_allowed else (401, {"error": "Invalid credentials"})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content := json.dumps(answer).encode())))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def _serve_file(self, repository, name):
        content = self.server.repositories.get(repository, {"files": {}})["files"].get(name)
        status = 503 if name in self.server.failing else 404 if content is None else 200
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(content) if status == 200 else 0))
        if status == 200:
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        elif status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if status == 200 and self.command == "GET":
            self.wfile.write(content)

    def _answer(self, path, body):
        hub = self.server
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": "me"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            is_private = asked.get("private") or asked.get("visibility") == "private"
            hub.repositories.setdefault(name, {"private": is_private, "files": {}})
            return status, {"url": f"{hub.url}/{name}"}
        if path.startswith("/storage/"):
            hub.large_files[path.rpartition("/")[2]] = body
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return 200, {
                "objects": [
                    one | {"actions": {"upload": {"href": f"{hub.url}/storage/{one['oid']}"}}} for one in objects
                ]
            }
        name, action = re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)/?(\w*).*", path).groups()
        if name not in hub.repositories:
            return 404, {"error": "Repository not found"}
        return 200, self._about(name, hub.repositories[name], action, body)

    def _about(self, name, repository, action, body):
        files = repository["files"]
        if action == "tree":
            return [{"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in files]
        if action == "preupload":
            modes = {
                one["path"]: "lfs" if one["path"].endswith("tensors") else "regular"
                for one in json.loads(body)["files"]
            }
            return {
                "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            }
        if action != "commit":
            return {"id": name, "private": repository["private"], "sha": repository.get("commit", COMMIT)}
        for change in map(json.loads, body.splitlines()):
            kind, value = change["key"], change["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.server.large_files[value["oid"]]
                )
        return {"commitUrl": f"{self.server.url}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}


@contextmanager
def stand_in_hub():
    """Yields the server, with its `repositories`, and the `environment` that leads a client to it alone."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.repositories, hub.large_files = f"http://127.0.0.1:{hub.server_port}", {}, {}
        hub.failing = set()  # The files for which it answers 503.
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        hub.environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1")
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
