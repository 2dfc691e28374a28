"""`prepare` from the hub, a shard at a time. A server on loopback plays the hub."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file

from support.gguf_files import Type, save_gguf
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.pack.store import open_pack

COMMIT, NAME = "c" * 40, "someone/model"
WEIGHTS = (".safetensors", ".gguf")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, data=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        files = {f.relative_to(hub.root).as_posix(): f for f in hub.root.rglob("*") if f.is_file()}
        if path == f"/api/models/{NAME}":
            siblings = [{"rfilename": name, "size": f.stat().st_size} for name, f in files.items()]
            return self.answer(
                200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
            )
        if (name := path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")) not in files:
            return self.answer(404, X_Error_Code="RepoNotFound")
        data, wanted = files[name].read_bytes(), re.findall(r"\d+", self.headers.get("Range", ""))
        if wanted and hub.knows_ranges:
            return self.answer(206, data[int(wanted[0]) : int(wanted[1]) + 1])
        if self.command == "GET" and not wanted and name.endswith(WEIGHTS):
            if name == hub.refused:
                return self.answer(403)
            hub.fetched[name] += 1
            held = [f for f in (hub.output / ".fetched").rglob("*") if f.name.endswith(WEIGHTS)]
            hub.max_held = max(hub.max_held, len(held) + 1)
        return self.answer(200, data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.output = tmp_path / "repository", tmp_path / "out"
        server.fetched, server.max_held, server.refused, server.knows_ranges = (
            Counter(),
            0,
            None,
            True,
        )
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def assert_as_if_local(prepare, hub, *words):
    local = hub.output.with_name("local")
    prepare(*words, "--no-calibration", output=local)
    ours, theirs = (open_pack(Checkpoint(folder), Settings()) for folder in (hub.output, local))
    ours.verify()
    assert (ours.fingerprint, ours.origin[1:]) == (theirs.fingerprint, theirs.origin[1:])
    names = {path.name for path in local.iterdir()} - {PACK_FILE}
    assert {path.name for path in hub.output.iterdir()} - {PACK_FILE} == names
    assert all((hub.output / name).read_bytes() == (local / name).read_bytes() for name in names)
    assert not list(hub.output.with_name("hub-cache").rglob("*.safetensors"))


@pytest.mark.parametrize(("name", "knows_ranges"), [("fp8-block", True), ("ct-int4", False)])
def test_each_shard_is_fetched_once_and_dropped(plain, hub, prepare, name, knows_ranges):
    save_quantised(plain, hub.root, FORMATS[name], shards=7)
    hub.knows_ranges = knows_ranges
    prepare(NAME, "--no-calibration")
    # Two, since the cuts fall inside experts.
    assert list(hub.fetched.values()) == [1] * 7 and hub.max_held == 2
    assert_as_if_local(prepare, hub, hub.root)


def test_split_gguf_files_in_a_subfolder(plain, hub, prepare):
    (hub.root / "Q8_0").mkdir(parents=True)
    first = save_gguf(plain, hub.root / "Q8_0" / "m.gguf", kind=Type.Q8_0, tensors_a_file=3)
    prepare(f"{NAME}/Q8_0/{first.name}", "--config", plain, "--no-calibration")
    assert list(hub.fetched.values()) == [1] * 9 and hub.max_held == 1
    assert_as_if_local(prepare, hub, first, "--config", plain)


def test_a_broken_run_goes_on_from_its_last_whole_layer(plain, hub, prepare):
    save_quantised(plain, hub.root, FORMATS["fp8-block"], shards=7)
    hub.refused = "model-00006-of-00007.safetensors"
    with pytest.raises(SystemExit, match=f"(?s)could not be fetched.*{hub.refused}"):
        prepare(NAME, "--no-calibration")
    assert not (hub.output / PACK_FILE).exists()
    hub.refused = None
    prepare(NAME, "--no-calibration")
    assert [hub.fetched[f"model-0000{n}-of-00007.safetensors"] for n in (1, 2, 3)] == [1, 1, 1]
    assert_as_if_local(prepare, hub, hub.root)


def test_mistakes_are_found_before_any_shard_is_fetched(plain, hub, prepare):
    with pytest.raises(
        SystemExit, match="'someone/else' is not a folder, and could not be fetched"
    ):
        prepare("someone/else", "--no-calibration")
    copy_without_weights(plain, hub.root)
    tensors = load_file(plain / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_shards(hub.root, tensors, 3)
    with pytest.raises(SystemExit, match="lacks the up weights of expert 2 in layer 1"):
        prepare(NAME, "--no-calibration")
    (hub.root / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"00003-of-00003.* is missing"):
        prepare(NAME, "--no-calibration")
    assert not hub.fetched
