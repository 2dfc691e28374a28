"""A server on loopback that plays Hugging Face's hub and ModelScope, with one repository."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants, hf_api

NAME, MAIN, BRANCH = "someone/model", "c" * 40, "d" * 40
COMMITS = {"main": MAIN, MAIN: MAIN, "refs/pr/1": BRANCH, BRANCH: BRANCH}
WEIGHTS = (".safetensors", ".gguf")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def meets(self, fault):
        """Each of the hub's `faults` comes once."""
        return fault in self.server.faults and not self.server.faults.remove(fault)

    def answer(self, status, data=b"", is_cut=False, **headers):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if is_cut else data)

    def files(self, commit):
        root = self.server.root if commit == MAIN else self.server.branch
        found = filter(lambda file: file.is_file(), root.rglob("*"))
        return {file.relative_to(root).as_posix(): file.read_bytes() for file in found}

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.asked.append(path := unquote(url.path))
        if match := re.fullmatch(f"/api/models/{NAME}(?:/(revision|tree)/(.+))?", path):
            return self.list_files(match[1] == "tree", COMMITS.get(match[2] or "main"))
        if match := re.fullmatch(f"/{NAME}/resolve/({MAIN}|{BRANCH})/(.+)", path):
            return self.send_file(*match.groups())
        if path == f"/api/v1/models/{NAME}/repo/files":
            files = [{"Path": name, "Size": len(data)} for name, data in self.files(MAIN).items()]
            return self.answer(200, {"Code": 200, "Data": {"Files": files}})
        if path == f"/api/v1/models/{NAME}/repo":
            return self.send_file(MAIN, parse_qs(url.query)["FilePath"][0])
        return self.answer(404, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET

    def list_files(self, is_tree, commit):
        if not commit:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if status := next(filter(self.meets, ("429", "503")), None):
            return self.answer(int(status), Retry_After=0)
        files = [
            {"type": "file", "path": name, "rfilename": name, "size": len(data)}
            | {"oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.files(commit).items()
        ]
        listing = files if is_tree else {"id": NAME, "sha": commit, "siblings": files}
        return self.answer(200, listing, self.meets("cut listing"))

    def send_file(self, commit, name):
        hub, data = self.server, self.files(commit)[name]
        wanted = re.findall(r"\d+", self.headers.get("Range", ""))
        if wanted and hub.knows_ranges:
            part = data[int(wanted[0]) : int(wanted[1]) + 1]
            return self.answer(206, part, self.meets("cut header"))
        if self.command == "GET" and not wanted and name.endswith(WEIGHTS):
            if name == hub.refused:
                return self.answer(403)
            hub.fetched[name] += 1
            held = [f for f in (hub.output / ".fetched").rglob("*") if f.name.endswith(WEIGHTS)]
            hub.max_held = max(hub.max_held, len(held) + 1)
        return self.answer(200, data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=commit)


@contextmanager
def played_hub(folder, monkeypatch):
    """It serves the files in its `root`, and those in its `branch` as refs/pr/1."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.root, hub.branch, hub.output = (folder / n for n in ("repository", "branch", "out"))
        hub.fetched, hub.asked, hub.max_held = Counter(), [], 0
        hub.faults, hub.refused, hub.knows_ranges = set(), None, True
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", url)
        for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME"):
            monkeypatch.setenv(name, str(folder / name.lower()))
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
