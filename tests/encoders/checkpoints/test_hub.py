"""What is fetched from the hub, whose client is replaced by one that copies local folders."""

import functools
import http.server
import itertools
import json
import shutil
import threading

import huggingface_hub.utils
import pytest
import safetensors.torch
import torch

from jaxprobe import JaxprobeError
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.names import parse_encoder_name
from tests.tiny_models import edit_json


@pytest.fixture
def hub(tiny_bert, tmp_path, monkeypatch):
    """Has org/both, with weights in both formats, and org/old, with only PyTorch's."""
    both = shutil.copytree(tiny_bert, tmp_path / "org" / "both")
    torch.save(safetensors.torch.load_file(both / "model.safetensors"), both / "pytorch_model.bin")
    shutil.copytree(both, tmp_path / "org" / "old", ignore=shutil.ignore_patterns("*.safetensors"))

    def snapshot_download(repository, revision, allow_patterns):
        if not (tmp_path / repository).exists():
            raise OSError("404 Not Found")
        commit = {None: "c0ffee", "v1": "decade"}.get(revision, revision)
        snapshot = tmp_path / "cache" / repository / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        paths = [
            path for pattern in allow_patterns for path in (tmp_path / repository).glob(pattern)
        ]
        assert paths, "the client would print: No files matched allow_patterns"
        for path in paths:
            shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("org/both", ["both/snapshots/c0ffee/model.safetensors"]),
        ("org/old@v1", ["old/snapshots/decade/pytorch_model.bin"]),
        ("org/old+tokenizer=org/both@v1", ["old/snapshots/c0ffee/pytorch_model.bin"]),
        ("random:org/both", []),
    ],
)
def test_only_the_weights_that_are_needed_are_downloaded(hub, name, weights):
    checkpoint = open_checkpoint(parse_encoder_name(name))
    found = [path for path in hub.rglob("*") if path.suffix in (".safetensors", ".bin")]
    assert found == [hub / "org" / path for path in weights]
    assert checkpoint.revision == ("decade" if name == "org/old@v1" else "c0ffee")
    assert (checkpoint.tokenizer_folder / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("name", "role"), [("org/gone", "encoder"), ("org/both+tokenizer=org/gone", "tokenizer")]
)
def test_the_part_that_cannot_be_reached_is_named(hub, name, role):
    with pytest.raises(JaxprobeError, match=f"Cannot get the {role} 'org/gone': 404"):
        open_checkpoint(parse_encoder_name(name))


def test_shards_are_those_that_the_index_names(hub, tiny_bert, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    repository = shutil.copytree(tiny_bert, tmp_path / "org" / "sharded", ignore=ignore)
    tensors = safetensors.torch.load_file(tiny_bert / "model.safetensors")
    places = dict(zip(tensors, itertools.cycle(["part[1].safetensors", "b.safetensors"])))
    for shard in [*places.values(), "model-00001-of-00001.safetensors"]:
        own = {name: tensors[name] for name in tensors if places[name] == shard}
        safetensors.torch.save_file(own, repository / shard)
    (repository / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    checkpoint = open_checkpoint(parse_encoder_name("org/sharded"))
    assert checkpoint.shapes.keys() == tensors.keys()
    assert {path.name for path in hub.rglob("*.safetensors")} == set(places.values())


@pytest.mark.parametrize("name", ["org/both", "org/old"])
def test_bars_are_drawn_only_while_weights_are_downloaded(hub, name, monkeypatch):
    download, with_bars = huggingface_hub.snapshot_download, []

    def watched(*arguments, **options):
        with_bars.append(not huggingface_hub.utils.are_progress_bars_disabled())
        return download(*arguments, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", watched)
    huggingface_hub.utils.enable_progress_bars()
    for is_cached in (False, True):
        with_bars.clear()
        open_checkpoint(parse_encoder_name(name))
        assert any(with_bars) != is_cached
    assert not huggingface_hub.utils.are_progress_bars_disabled()


@pytest.mark.parametrize("nested", [False, True])
def test_a_quantised_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, nested):
    settings = {"quantization_config": {"quant_method": "gptq"}}
    edit_json(
        tmp_path / "org/both/config.json", **{"text_config": settings} if nested else settings
    )
    with pytest.raises(JaxprobeError, match="org/both is quantised"):
        open_checkpoint(parse_encoder_name("org/both"))
    assert not [*hub.rglob("*.safetensors")]


class GatedHub(http.server.BaseHTTPRequestHandler):
    """As the hub does, it lists a gated model's files and withholds them. It hides any other."""

    def do_GET(self):
        is_gated = "org/gated" in self.path
        listing = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        body = json.dumps(
            listing if "/tree/" in self.path else {"id": "org/gated", "sha": "a" * 40}
        )
        self.send_response(200 if is_gated and self.path.startswith("/api/") else 401)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_a_gated_or_private_model_says_how_to_get_in(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        local = {
            "endpoint": f"http://127.0.0.1:{httpd.server_port}",
            "cache_dir": tmp_path,
            "token": False,
        }
        download = functools.partial(huggingface_hub.snapshot_download, **local)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        with pytest.raises(JaxprobeError, match=r"is gated.*co/org/gated.*hf auth login") as gated:
            open_checkpoint(parse_encoder_name("org/gated"))
        with pytest.raises(JaxprobeError, match="If it is private, log in"):
            open_checkpoint(parse_encoder_name("org/hidden"))
        httpd.shutdown()
    assert "An encoder is one of" not in str(gated.value)
