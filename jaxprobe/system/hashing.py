"""Content fingerprints. Stored data is keyed by these, so their values must never change."""

import hashlib
import json
from pathlib import Path

import numpy as np

# For arrays of `text_digest`s.
KEY_DTYPE = np.dtype("S16")


def digest(*parts: object) -> str:
    """32 hex digits for a sequence of arrays and JSON values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype.str}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
        state.update(b"\0")
    return state.hexdigest()[:32]


def text_digest(*parts: str) -> bytes:
    """16 bytes for a few strings, of which only the last may hold a NUL."""
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=16).digest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
