"""Fetching a data set's files from the Hugging Face hub, by an `hf://` address."""

import contextlib
import functools
import glob
import re
from pathlib import Path

from jaxprobe.data.io.text import MAX_BYTES
from jaxprobe.errors import JaxprobeError, first_line

PREFIX = "hf://"
_ADDRESS = re.compile(
    r"hf://(?:datasets/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*?))?/?"
)
_ENDINGS = ("parquet", "json", "ndjson", "csv", "tsv", "txt", "xlsx", "conll", "data", "gold")


@functools.cache
def fetch_dataset(address: str) -> tuple[Path, str]:
    """The file or folder in the hub's cache, and the data set's name."""
    if not (parts := _ADDRESS.fullmatch(address)) or ".." in (path := parts["path"] or "").split(
        "/"
    ):
        raise JaxprobeError(
            f"{address} is no data set's address. Write hf://datasets/OWNER/NAME, with any "
            "@REVISION, and then any folder or file."
        )
    import huggingface_hub  # only here, since it takes a while

    folder = f"{glob.escape(path)}/" if path else ""
    patterns = [f"{folder}*.{ending}*" for ending in _ENDINGS]
    if path:
        patterns += [glob.escape(path), glob.escape(path.replace(".data", ".gold"))]
    fetch = functools.partial(
        huggingface_hub.snapshot_download,
        parts["repository"],
        repo_type="dataset",
        revision=parts["revision"],
        allow_patterns=patterns,
    )
    size = 0
    with contextlib.suppress(Exception):  # the download says what is wrong, or finds its copy
        size = sum(file.file_size for file in fetch(dry_run=True))  # type: ignore[attr-defined]
    if size > MAX_BYTES:
        raise JaxprobeError(
            f"{address} has {size:,} bytes, past the limit of {MAX_BYTES:,}. Add one of its "
            "folders or files to the address."
        )
    try:
        found = Path(str(fetch())) / path
    except Exception as error:  # the hub client's errors share no base class
        raise JaxprobeError(
            f"Cannot get {address}: {first_line(error)}\nCheck the name. For a gated or private "
            "data set, ask for access on its page, and log in with `hf auth login`."
        ) from error
    if not found.exists():
        raise JaxprobeError(f"{address} has no tables. Check the list of files on its page.")
    return found, parts["repository"].partition("/")[2]
