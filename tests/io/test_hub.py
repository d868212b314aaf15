"""The real client, in a process of its own, against a hub that the test serves on loopback."""

import hashlib
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

import shapewise as sw
from shapewise.io.hub import HubAddress

from support.checkpoints import BASE
from support.cli import DECODER, run_process
from support.files import WEIGHT, with_external_data

pytest.importorskip("huggingface_hub")
COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path):
    onnx.save(onnx.load(DECODER), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    files = {f"onnx/{name}": (tmp_path / name).read_bytes() for name in ("model.onnx", "weights.bin")}
    header = json.dumps({"all": {"dtype": "F16", "shape": [500_000], "data_offsets": [0, 10**6]}}).encode()
    for folder in ("", "tiny/"):
        files[f"{folder}config.json"] = json.dumps(BASE | {"model_type": "llama", "num_hidden_layers": 1}).encode()
        files[f"{folder}model.safetensors"] = struct.pack("<Q", len(header)) + header
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            if path.startswith("/api/models/owner/repo/tree/"):
                body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]).encode()
            else:
                body = files.get(path.split("/", 5)[-1])
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            fetched.append(self.path.rpartition("/")[2] + " in part" * ("Range" in self.headers))
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        yield lambda *words, **changed: run_process(*words, **settings | changed), fetched
        server.shutdown()


def test_weights_are_fetched_only_for_a_command_that_needs_them(hub):
    run, fetched = hub
    summary = run("hf://owner/repo/onnx/model.onnx", "--json")
    assert json.loads(summary.out)["symbols"] == ["batch", "seq", "past"]
    assert "weights.bin" not in fetched
    checked = run("check", "hf://owner/repo/onnx/model.onnx", "--runs", "1")
    assert (checked.status, "made-up" in checked.err, "weights.bin" in fetched) == (0, False, True)


@pytest.mark.parametrize("folder", ["", "/tiny"])
def test_only_the_headers_of_a_checkpoint_are_fetched(hub, folder):
    pytest.importorskip("transformers")
    run, fetched = hub
    found = json.loads(run("llm", f"hf://owner/repo{folder}", "--json").out)
    assert (found["weight_bytes"], found["weights_source"], found["types"]["cache"]) == (10**6, "headers", "float16")
    assert [name for name in fetched if "safetensors" in name] == ["model.safetensors in part"]
    if not folder:  # the second question needs neither the headers nor torch
        again = run("llm", "hf://owner/repo", "--json", PYTHONPROFILEIMPORTTIME="1")
        imported = {line.rpartition("|")[2].strip() for line in again.err.splitlines()}
        assert json.loads(again.out) == found
        assert imported & {"numpy", "torch", "transformers"} == {"numpy"}
        assert fetched.count("model.safetensors in part") == 1


def test_a_repository_lists_its_models(hub):
    assert hub[0]("hf://owner/repo")[:2] == (0, "hf://owner/repo/onnx/model.onnx\n")


@pytest.mark.parametrize(("offline", "message"), [("0", "there is no"), ("1", "check the network")])
def test_a_failure_is_one_clear_line(hub, offline, message):
    result = hub[0]("hf://owner/repo/absent.onnx", HF_HUB_OFFLINE=offline)
    assert (result.status, message in result.err, "Traceback" in result.err) == (2, True, False)


@pytest.mark.parametrize(
    "text", ["hf://owner/repo@v1/a/m.onnx", "hf://owner/repo/blob/v1/a/m.onnx", "HF://owner/repo@v1//a/m.onnx "]
)
def test_addresses(text):
    assert HubAddress.parse(text) == HubAddress("owner/repo", "v1", "a/m.onnx")


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("hf://models/owner/repo@refs/pr/3/v1.5/m.onnx", "refs/pr/3"),
        ("hf://owner/repo/v1.5/m.onnx?download=true", None),
        ("https://huggingface.co/owner/repo/resolve/main/v1.5/m.onnx?download=true", "main"),
    ],
)
def test_the_clients_own_forms(text, revision):
    assert HubAddress.parse(text) == HubAddress("owner/repo", revision, "v1.5/m.onnx")


@pytest.mark.parametrize(("store", "is_read"), [("cache/blobs/ab", True), ("elsewhere", False)])
def test_weights_may_be_linked_into_the_shared_store_and_nowhere_else(tmp_path, store, is_read):
    repository = tmp_path / "cache" / "models--owner--repo"
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs", tmp_path / store):
        folder.mkdir(parents=True)
    for file in with_external_data(tmp_path / "saved").parent.iterdir():
        (repository / "blobs" / file.name).symlink_to(file.rename(tmp_path / store / file.name))
        (snapshot / file.name).symlink_to(repository / "blobs" / file.name)
    sw.optimize(snapshot / "m.onnx").save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").exists() == is_read
    if is_read:
        assert onnx.load(tmp_path / "out.onnx").graph.initializer[0].raw_data == WEIGHT.tobytes()


@pytest.mark.parametrize("text", ["hf://", "hf://owner", "hf://owner/repo/../m.onnx"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(sw.UsageError, match="owner/repo"):
        sw.analyze(text)
