import functools
import gc
import http.server
import importlib.metadata
import os
import threading
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

# Set JAX_PLATFORMS=cuda,cpu to run the parity tests on a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tiny models spend their time compiling, which these cut to a third. XLA_FLAGS= turns them off.
# XLA aborts on a flag that it does not know, so they are only for the pinned release.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=1 --xla_cpu_use_fusion_emitters=false "
        "--xla_cpu_parallel_codegen_split_count=1",
    )
# Workers, subprocesses and later runs share this, and so compile each program once between them.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".compiled_cache")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # there is a worker for each core
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# There is no such scheme, so a test that falls through to a download opens no socket.
os.environ["JAXPROBE_LASER_URL"] = os.environ["JAXPROBE_ELMO_URL"] = "blocked://tests"

import jax
import pytest
import requests

jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the slow tests, as CI does.")
    parser.addoption("--thorough", action="store_true", help="Also run what CI has no time for.")


def pytest_collection_modifyitems(config, items):
    """A test that is named, or chosen with -m or -k, runs even if it is slow."""
    is_chosen = config.option.markexpr or config.option.keyword or "::" in "".join(config.args)
    if not (config.option.thorough or is_chosen):
        marks = {"thorough"} if config.option.slow else {"thorough", "slow", "real_weights"}
        config.hook.pytest_deselected(items=[item for item in items if marks & set(item.keywords)])
        items[:] = [item for item in items if not marks & set(item.keywords)]


def pytest_collection_finish():
    """Runs collect garbage between stages, and should not walk every imported library each time."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def downloads_stay_on_loopback():
    """A test that falls through to a default address fails before it opens a socket."""
    get = requests.get

    def guarded(url, **options):
        if url.startswith("http") and urlsplit(url).hostname != "127.0.0.1":
            pytest.fail(f"It would download {url}")
        return get(url, **options)

    with mock.patch("requests.get", guarded):
        yield


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """No test touches the user's cache."""
    monkeypatch.setenv("JAXPROBE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    """Drawing one takes longer than most test runs do. tests/report/ draws them."""
    monkeypatch.setattr("jaxprobe.report.writing.write_report", lambda *_: None)


@pytest.fixture(scope="session")
def tiny_models():
    pytest.importorskip("torch")  # launch/check_install.sh runs tests without it
    return importlib.import_module("tests.tiny_models")


@pytest.fixture(scope="session")
def tiny_bert(tiny_models, tmp_path_factory):
    return tiny_models.save_bert(tmp_path_factory.mktemp("tiny_bert"))


@pytest.fixture(scope="session")
def tiny_xlmr(tiny_models, tmp_path_factory):
    return tiny_models.save_xlmr(tmp_path_factory.mktemp("tiny_xlmr"))


@pytest.fixture
def server(tmp_path):
    """A web server on loopback. It serves `root`, and cuts short the paths in `broken`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, outputfile):
            httpd.requested.append(self.path)
            outputfile.write(source.read(10 if self.path in httpd.broken else -1))

        def log_message(self, *args):
            pass

    root = tmp_path / "served"
    root.mkdir()
    handler = functools.partial(Handler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        httpd.root, httpd.requested, httpd.broken = root, [], set()
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()
