"""An encoder's vectors for a list of sentences, computed only where the cache lacks them."""

import contextlib
import functools
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float32, Int

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncodedBatch, Encoder, Readout
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.background import Worker
from jaxprobe.system.files import atomic_write, remove_partial_files
from jaxprobe.system.hashing import digest
from jaxprobe.system.hosts import STORAGE_DELAY_SECONDS, Hosts
from jaxprobe.system.progress import progress_bar, say
from jaxprobe.vectors.cache import FORMAT_FOLDER, note_use
from jaxprobe.vectors.matrices import Vectors
from jaxprobe.vectors.shards import KEY_DTYPE, ShardFolder, WantedKeys

# One buffer fills while the last is written.
_BUFFER_BYTES = 64 * 2**20
_SECONDS_UNTIL_ABANDONED = 3600


class CachedVectors(Vectors):
    def __init__(self, folder: ShardFolder, wanted: WantedKeys, identity: str) -> None:
        self.folder = folder
        self._wanted = wanted
        self._identity = identity
        self.count, self.width = len(wanted.keys), folder.width

    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        return digest(self._identity, self._wanted.keys[rows])

    def read_into(
        self, out: Float32[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]
    ) -> None:
        self.folder.read_into(out, self._wanted, rows)


class Features:
    """`vectors` has a row per sentence. Jobs can name it at once, and read it after `fill`."""

    def __init__(
        self,
        cache_dir: Path,
        encoder: Encoder,
        sentences: Sequence[Sentence],
        readouts: Sequence[Readout],
    ) -> None:
        self._encoder = encoder
        self._sentences = sentences
        language_key = functools.cache(encoder.language_key)
        keys = b"".join(sentence.key(language_key(sentence.language)) for sentence in sentences)
        self._keys = np.frombuffer(keys, KEY_DTYPE)
        self._wanted = WantedKeys(self._keys)
        self._root = root = (
            cache_dir / FORMAT_FOLDER / f"{encoder.fingerprint}-{encoder.arithmetic}"
        )
        self.vectors = {
            readout: CachedVectors(
                ShardFolder(root / "-".join(map(str, parts)), encoder.width(readout)),
                self._wanted,
                digest(root.name, parts),
            )
            for readout in readouts
            for parts in [
                [
                    *readout[: 2 if readout.site == "residual" else 3],
                    *filter(None, [encoder.readout_key(readout)]),
                ]
            ]
        }

    @property
    def fingerprint(self) -> str:
        return digest(self._root.name, list(self.vectors), self._keys)

    def missing(self) -> dict[Readout, Int[np.ndarray, "row"]]:
        """The distinct sentences that each incomplete readout lacks."""
        distinct = self._wanted.distinct
        lacking = {
            readout: distinct[vectors.folder.lacks(self._wanted)[distinct]]
            for readout, vectors in self.vectors.items()
        }
        return {readout: rows for readout, rows in lacking.items() if len(rows)}

    def fill(self, label: str, hosts: Hosts | None = None, buffer_seconds: float = 30) -> int:
        """Encodes what is missing, shared between `hosts`. Returns how many sentences that was."""
        hosts = hosts or Hosts()
        note_use(self._root, label)
        if hosts.is_first:
            self._remove_damaged(label)
        hosts.gather()
        if not hosts.total(len(missing := self.missing())):
            return 0
        lacking = np.zeros(len(self._keys), bool)
        for rows in missing.values():
            lacking[rows] = True
        batched = self._batched_with(lacking)
        hosts.agree(
            digest(lacking, batched),
            "The hosts found different vectors in the cache. Is another run writing to it?",
        )
        with atomic_write(self._batching_path) as file:
            file.write(np.packbits(batched).tobytes())
        own = np.flatnonzero(batched)[hosts.index :: hosts.count]
        if lacking[own].any():
            batches = self._encode(label, own, lacking[own], list(missing))
            self._store(batches, missing, hosts, buffer_seconds)
        if hosts.count > 1:
            hosts.gather()
            hosts.wait_until(lambda: not self.missing(), STORAGE_DELAY_SECONDS)
        return int(lacking.sum())

    def _remove_damaged(self, label: str) -> None:
        folders = [vectors.folder for vectors in self.vectors.values()]
        with ThreadPoolExecutor() as threads:
            counts = threads.map(lambda folder: folder.remove_damaged(self._wanted), folders)
            damaged = sum(counts)
        if damaged:
            say(f"{damaged} of {label}'s files in the cache were damaged, and are made again.")

    @property
    def _batching_path(self) -> Path:
        return self._root / "batching" / digest(self._keys)

    def _batched_with(self, lacking: Bool[np.ndarray, "row"]) -> Bool[np.ndarray, "row"]:
        """The sentences to form batches from: those of an earlier attempt, if it had all of these.

        A vector's rounding depends on its batch, so this makes a resumed run exact.
        """
        with contextlib.suppress(OSError):
            bits = np.frombuffer(self._batching_path.read_bytes(), np.uint8)
            earlier = np.unpackbits(bits)[: len(lacking)].astype(bool)
            if len(earlier) == len(lacking) and earlier[lacking].all():
                return earlier
        return lacking

    def _encode(
        self,
        label: str,
        rows: Int[np.ndarray, "sentence"],
        needed: Bool[np.ndarray, "sentence"],
        readouts: Sequence[Readout],
    ) -> Generator[EncodedBatch, None, None]:
        sentences = [self._sentences[row] for row in rows]
        # Progress counts characters: long sentences come first, and take longer.
        sizes = np.array([len(sentence.text) + 1 for sentence in sentences]) * needed
        kind = "words" if sentences[0].span else "sentences"
        title = f"Encoding {needed.sum():,} {kind} with {label}"
        with progress_bar(title, int(sizes.sum())) as advance:
            for batch in self._encoder.encode(sentences, readouts, needed):
                vectors = batch.on_host()
                if not all(np.isfinite(array).all() for array in vectors.values()):
                    raise JaxprobeError(f"{label} gives NaN or infinite vectors.")
                yield EncodedBatch(rows[batch.indices], vectors)
                advance(int(sizes[batch.indices].sum()))

    def _store(
        self,
        batches: Generator[EncodedBatch, None, None],
        missing: dict[Readout, np.ndarray],
        hosts: Hosts,
        buffer_seconds: float,
    ) -> None:
        """Writes in the background, and saves what it has if it is interrupted."""
        for readout in missing:
            remove_partial_files(self.vectors[readout].folder.path, _SECONDS_UNTIL_ABANDONED)
        buffer: list[EncodedBatch] = []
        buffered_bytes, last_write = 0, time.monotonic()
        try:
            with Worker() as writer, contextlib.closing(batches):
                for batch in batches:
                    buffer.append(batch)
                    buffered_bytes += sum(array.nbytes for array in batch.vectors.values())
                    overdue = time.monotonic() - last_write >= buffer_seconds
                    if overdue or buffered_bytes > _BUFFER_BYTES:
                        writer.submit(self._write, buffer, missing)
                        buffer, buffered_bytes, last_write = [], 0, time.monotonic()
                    hosts.check_others()
        finally:
            self._write(buffer, missing)

    def _write(self, batches: list[EncodedBatch], missing: dict[Readout, np.ndarray]) -> None:
        if not batches:
            return
        rows = np.concatenate([batch.indices for batch in batches])
        for readout, lacking in missing.items():
            if (new := np.isin(rows, lacking, kind="table")).any():
                vectors = np.concatenate([batch.vectors[readout] for batch in batches])
                self.vectors[readout].folder.add(
                    self._keys[rows[new]], vectors if new.all() else vectors[new]
                )
