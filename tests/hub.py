"""A model hub on loopback, with as much of its HTTP API as downloads need."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from model_specs.checkpoint.hub import commit_of, download

_ROUTE = re.compile(
    r"/(?:api/models/)?(?P<name>[^/]+/[^/]+)"
    r"(?:/(?P<kind>resolve|revision|tree)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?"
)


def forget_commits():
    """As a new process would have."""
    commit_of.cache_clear()
    download.cache_clear()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.gated = {}, {}, set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, folder, branch="main"):
        """Makes a commit of the folder's files, and returns it."""
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        files = filter(Path.is_file, folder.rglob("*"))
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.refs.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        hub, name = self.server, route and route["name"]
        if name in hub.gated:
            return self._reply(401, error="GatedRepo")
        if name not in hub.refs:
            return self._reply(401, error="RepoNotFound")
        if not (commit := hub.refs[name].get(route["revision"] or "main")):
            return self._reply(404, error="RevisionNotFound")
        files = hub.commits[commit]
        if route["kind"] == "resolve":
            if route["file"] not in files:
                return self._reply(404, commit=commit, error="EntryNotFound")
            return self._reply(200, files[route["file"]], commit)
        listing = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        if route["kind"] == "tree":
            listing = [
                {"type": "file", "path": path, "size": len(data), "oid": _etag(data)}
                for path, data in files.items()
            ]
        return self._reply(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def _reply(self, status, body=b"", commit=None, error=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{_etag(body)}"'}
        for name, value in (headers | {"X-Repo-Commit": commit, "X-Error-Code": error}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()
