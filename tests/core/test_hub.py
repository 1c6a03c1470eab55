"""Hub names, against a small Hub of our own on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from embedding_repair import RepairError, repair
from embedding_repair.core.checkpoint import hub
from embedding_repair.core.checkpoint.directory import open_source
from tests import tiny

COMMIT = "a" * 40
EXTRAS = {
    "modules.json": json.dumps([{"path": "1_Pooling"}]).encode(),
    "1_Pooling/config.json": b"{}",
    "README.md": b"A model card",
    "onnx/model.onnx": b"",
    "pytorch_model.bin": b"",
}
REFUSALS = {"gated": (403, "GatedRepo"), "misspelt": (404, "RepoNotFound")}


@pytest.fixture
def server(broken, tmp_path, monkeypatch):
    files = {str(name): content for name, content in tiny.files_in(broken).items()} | EXTRAS
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(path := self.path.partition("?")[0])
            if self.server.is_stalled:
                finished.wait(20)
                return
            status, code = next((it for name, it in REFUSALS.items() if name in path), (200, ""))
            if "/resolve/" in path:
                body = files[path.split("/resolve/")[1].partition("/")[2]]
            elif "/tree/" in path:
                listed = [
                    {"type": "file", "path": n, "size": len(it), "oid": n}
                    for n, it in files.items()
                ]
                body = json.dumps(listed).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "our/model", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
            for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.requests, running.is_stalled = files, [], False
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield running
        finished.set()
        running.shutdown()


def test_the_whole_model_is_fetched_and_the_rest_is_listed(server, tmp_path):
    repair("our/model", recipe="mean", out=tmp_path / "out")
    assert (tmp_path / "out/model/1_Pooling/config.json").is_file()
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["files_left_out"] == ["damage.json", "onnx", "pytorch_model.bin"]
    assert not any("onnx" in path or ".bin" in path for path in server.requests)


@pytest.mark.parametrize(
    ("name", "reason"), [("our/gated", "gated .* Accept its terms"), ("our/misspelt", "spelling")]
)
def test_a_refusal_gets_its_real_reason(server, name, reason):
    with pytest.raises(RepairError, match=reason):
        open_source(name)


def test_a_stalled_hub_is_named_and_a_cached_model_does_without_it(server, monkeypatch, capsys):
    cached = open_source("our/model")
    server.is_stalled, server.requests[:] = True, []
    assert open_source("our/model", COMMIT) == cached
    assert server.requests == []

    monkeypatch.setattr(hub, "CACHED_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(hub, "UNCACHED_TIMEOUT_SECONDS", 0.1)
    (cached.directory / "README.md").unlink()
    assert open_source("our/model") == cached
    assert "Using the cached copy" in capsys.readouterr().err
    with pytest.raises(RepairError, match="did not respond in time"):
        open_source("our/other")


def test_repository_of_gguf_files_is_named(server):
    server.files.clear()
    server.files["Q4_K_M/model.gguf"] = b"GGUF"
    with pytest.raises(RepairError, match=r"Q4_K_M/model\.gguf\. GGUF files are not supported"):
        open_source("our/model")
    assert not any(".gguf" in path for path in server.requests)
