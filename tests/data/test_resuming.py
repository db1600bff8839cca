import gzip
import hashlib
import http.server
import random
import threading

import pytest

from jaxprobe import JaxprobeError
from jaxprobe.data.io.download import download

OLD, NEW = (random.Random(seed).randbytes(500_000) for seed in (0, 1))
PART = 2 * 2**16


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server
        wanted = self.headers.get("Range")
        state.ranges.append(wanted)
        is_current = self.headers.get("If-Range") in state.version.values()
        partial = wanted and state.takes_ranges and (is_current or not state.heeds_if_range)
        start = int(wanted.removeprefix("bytes=").rstrip("-")) if partial else 0
        body = state.body[start:]
        self.send_response(416 if not body else 206 if partial else 200)
        if partial and body:
            self.send_header(
                "Content-Range", f"bytes {start}-{len(state.body) - 1}/{len(state.body)}"
            )
        for name, value in {"Content-Length": len(body), **state.version, **state.extra}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: state.cuts.pop(0)] if state.cuts else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def host():
    """Serves `body` with ranges. Each of `cuts` ends one response after that many bytes."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.body, httpd.version, httpd.extra = OLD, {"ETag": '"1"'}, {}
        httpd.ranges, httpd.cuts = [], []
        httpd.takes_ranges = httpd.heeds_if_range = True
        httpd.handle_error = lambda *args: None  # a client may hang up
        httpd.url = f"http://127.0.0.1:{httpd.server_port}/file"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def interrupt(host, path):
    host.cuts[:] = [PART, 0]
    with pytest.raises(JaxprobeError, match="Run again"):
        download(host.url, path)
    assert not path.exists()
    host.ranges.clear()


@pytest.mark.parametrize(
    "version",
    [{"ETag": '"1"'}, {"ETag": 'W/"1"', "Last-Modified": "Sat, 04 Jan 2025 06:30:00 GMT"}],
)
def test_a_second_run_fetches_only_the_rest(host, tmp_path, version):
    host.version = version
    interrupt(host, path := tmp_path / "file")
    assert download(host.url, path, OLD[:3]).read_bytes() == OLD
    assert host.ranges == [f"bytes={PART}-"]
    assert sum(one.stat().st_size for one in tmp_path.iterdir()) == len(OLD)


def test_a_dropped_connection_is_picked_up_in_the_same_run(host, tmp_path):
    host.cuts[:] = [PART, PART]
    assert download(host.url, tmp_path / "file").read_bytes() == OLD
    assert host.ranges == [None, f"bytes={PART}-", f"bytes={2 * PART}-"]


@pytest.mark.parametrize("heeds_if_range", [True, False])
@pytest.mark.parametrize("body", [NEW, NEW[:100]], ids=["as long", "shorter than what is kept"])
def test_a_rewritten_file_is_never_joined_to_the_old_one(host, tmp_path, heeds_if_range, body):
    interrupt(host, path := tmp_path / "file")
    host.body, host.version, host.heeds_if_range = body, {"ETag": '"2"'}, heeds_if_range
    assert download(host.url, path).read_bytes() == body


def test_a_server_without_ranges_sends_it_all_again(host, tmp_path):
    host.takes_ranges = False
    interrupt(host, path := tmp_path / "file")
    assert download(host.url, path).read_bytes() == OLD


def test_a_file_with_no_version_is_not_resumed(host, tmp_path):
    host.version, host.heeds_if_range = {}, False
    interrupt(host, path := tmp_path / "file")
    host.body, host.cuts = NEW, []
    assert download(host.url, path).read_bytes() == NEW
    assert host.ranges == [None]


def test_a_body_that_the_server_compresses_anyway_is_stored_plain(host, tmp_path):
    host.body, host.extra = gzip.compress(OLD), {"Content-Encoding": "gzip"}
    assert download(host.url, tmp_path / "file").read_bytes() == OLD


def test_two_downloads_at_once_fetch_the_file_once(host, tmp_path):
    threads = [threading.Thread(target=download, args=(host.url, tmp_path / "file")) for _ in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ((tmp_path / "file").read_bytes(), host.ranges) == (OLD, [None])


def test_a_folder_that_cannot_be_made_is_reported(host, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(JaxprobeError, match="save it as"):
        download(host.url, tmp_path / "taken" / "file")


def test_a_checksum_covers_the_whole_of_a_resumed_file(host, tmp_path):
    interrupt(host, path := tmp_path / "file")
    with pytest.raises(JaxprobeError, match="checksum differs"):
        download(host.url, path, sha256=hashlib.sha256(NEW).hexdigest())
    assert not path.exists()
    interrupt(host, path)
    assert download(host.url, path, sha256=hashlib.sha256(OLD).hexdigest()).read_bytes() == OLD
