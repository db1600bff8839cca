"""Sentences by language, and which of them are translations of each other."""

import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from jaxprobe.data.languages import base_language, distinct_codes, is_near_any, varieties_of
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.files import atomic_write

Nodes = Int[np.ndarray, "node"]
_NO_NODE = hash("")


@dataclasses.dataclass(frozen=True)
class Corpus:
    sentences: dict[str, list[str]]
    # Sentences share a number if a chain of links, through any language, joins them.
    translation_groups: dict[str, Int[np.ndarray, "sentence"]]
    has_links: bool
    skipped: dict[str, int]
    # Each sentence's line in its list, or its id in its table. A parallel corpus without links
    # gives translations the same one.
    positions: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notices: list[str] = dataclasses.field(default_factory=list)
    # For each row of the files, repeats included: its slot, which is a number that direct
    # translations share, and the index of its sentence.
    slots: dict[str, Int[np.ndarray, "2 row"]] | None = None
    # By series and language, the lengths of the lists that only their order pairs up.
    list_lengths: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)

    def check_aligned(self, series: str, languages: Iterable[str]) -> None:
        lengths = self.list_lengths[series]
        examples = {lengths[language]: language for language in languages if language in lengths}
        if len(examples) > 1:
            found = ", ".join(f"{code} has {length:,}" for length, code in examples.items())
            raise JaxprobeError(
                f"The rows of {series} cannot be paired by their order: {found}. Add an empty row "
                "for each missing translation, or use a table whose translations share an id."
            )

    def parallel(self, source: str, target: str) -> tuple[list[str], list[str]]:
        """The direct one-to-one translations of two languages, in the order of the files."""
        if self.slots is None:
            raise JaxprobeError(
                "A TFDS corpus does not keep which sentences are direct translations. "
                "Give --corpus the files that it was made from."
            )
        for series in self.list_lengths:
            self.check_aligned(series, (source, target))
        first, second = (_sole_occupants(self.slots[language]) for language in (source, target))
        _, here, there = np.intersect1d(first[0], second[0], True, return_indices=True)
        order = np.argsort(here)
        return (
            _take(self.sentences[source], first[1, here[order]]),
            _take(self.sentences[target], second[1, there[order]]),
        )

    def save(self, path: Path) -> None:
        """No text holds a NUL, so each column of strings is stored as one string."""
        assert self.slots is not None
        about = [
            list(self.sentences),
            self.has_links,
            self.skipped,
            self.notices,
            self.list_lengths,
        ]
        arrays: list[Any] = [_bytes_of([json.dumps(about)])]
        for language, texts in self.sentences.items():
            arrays += [_bytes_of(texts), _bytes_of(self.positions[language])]
            arrays += [self.translation_groups[language], self.slots[language]]
        with atomic_write(path) as file:
            np.savez(file, *arrays)

    @classmethod
    def load(cls, path: Path) -> "Corpus | None":
        """None if the file is missing or damaged. The archive has a checksum for each array."""
        with contextlib.suppress(Exception), path.open("rb") as file:
            about, *arrays = np.load(file).values()
            languages, has_links, skipped, notices, lengths = json.loads(_strings_of(about)[0])
            texts, positions, groups, slots = (
                dict(zip(languages, map(read, arrays[place::4]), strict=True))
                for place, read in enumerate(_READERS)
            )
            return cls(texts, groups, has_links, skipped, positions, notices, slots, lengths)
        return None


def _bytes_of(strings: list[str]) -> np.ndarray:
    return np.frombuffer("\0".join([*strings, ""]).encode(), np.uint8)


def _strings_of(array: np.ndarray) -> list[str]:
    return str(array.data, "utf-8").split("\0")[:-1]


_READERS: tuple[Any, ...] = (_strings_of, _strings_of, np.asarray, np.asarray)


def _sole_occupants(slots: Int[np.ndarray, "2 row"]) -> Int[np.ndarray, "2 row"]:
    return slots[:, _occurs_once(slots[0])]


def _occurs_once(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse] == 1


def _take(strings: Sequence[str], indices: np.ndarray) -> list[str]:
    return list(map(strings.__getitem__, indices.tolist()))


def hashes(values: Iterable[object]) -> Nodes:
    return np.fromiter(map(hash, values), np.int64)


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def components(first: Nodes, second: Nodes, asked: Nodes) -> Int[np.ndarray, "node"]:
    """A number for each asked node, which is the same for those that a chain of edges joins."""
    places, nodes = _numbered(np.concatenate([first, second, asked]))
    starts, ends, wanted = np.split(places, [len(first), 2 * len(first)])
    roots = np.arange(len(nodes))
    while (apart := starts != ends).any():
        starts, ends = starts[apart], ends[apart]
        # Each root goes under the lowest that an edge offers it, and then the paths are halved.
        np.minimum.at(roots, np.maximum(starts, ends), np.minimum(starts, ends))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
        starts, ends = roots[starts], roots[ends]
    return roots[wanted]


def _numbered(nodes: Nodes) -> tuple[Int[np.ndarray, "node"], Int[np.ndarray, "distinct"]]:
    """Numbers the nodes in the order of their first places, and gives those places."""
    import pandas as pd

    numbers = pd.factorize(nodes)[0]
    return numbers, np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


@dataclasses.dataclass
class _Rows:
    """Some of a variety's rows, as columns."""

    code: str
    texts: Shaped[np.ndarray, "node"]
    positions: Shaped[np.ndarray, "node"]
    nodes: Nodes
    slots: Nodes
    tatoeba_ids: Nodes
    meanings: Nodes


class CorpusBuilder:
    """Keeps the text of `languages`, or of all. Others count only as steps in chains of links.

    A node of the link graph is a Tatoeba id or the hash of a text, so identical strings are one
    node whatever their language. A 64-bit collision could only drop a test sentence needlessly.
    """

    def __init__(self, languages: Collection[str] | None) -> None:
        self._wanted = languages
        self._rows: list[_Rows] = []
        self._edges: list[tuple[Nodes, Nodes]] = []
        self._tatoeba_links: list[tuple[Nodes, Nodes]] = []
        self._has_links = False
        self.skipped: collections.Counter[str] = collections.Counter()
        self.notices: list[str] = []
        self.list_lengths: dict[str, dict[str, int]] = collections.defaultdict(dict)

    def keeps(self, code: str) -> bool:
        return self._wanted is None or is_near_any(code, self._wanted)

    def add(
        self,
        code: str | None,
        texts: str | Sequence[str],
        position: str | Sequence[str] = "",
        slots: Nodes | None = None,
        tatoeba_ids: Nodes | None = None,
        meanings: Nodes | None = None,
    ) -> Nodes:
        """Adds one sentence or a column of them, and returns their nodes.

        `meanings` are nodes to group the sentences by, in place of their own. With those, a text
        that two articles share does not chain the articles together.
        """
        texts = [texts.strip()] if isinstance(texts, str) else list(map(str.strip, texts))
        nodes = hashes(texts)
        filled = np.flatnonzero(nodes != _NO_NODE)
        self.skipped["empty"] += len(texts) - len(filled)
        none = np.full(len(texts), _NO_NODE)
        if tatoeba_ids is not None:
            self._edges.append((tatoeba_ids[filled], nodes[filled]))
        if code is None:
            self.skipped["unknown_language"] += len(filled)
        elif len(filled) and self.keeps(code):
            arrays = [none if array is None else array for array in (nodes, slots, tatoeba_ids)]
            arrays.append(nodes if meanings is None else meanings)
            self._has_links |= meanings is not None
            positions = np.broadcast_to(np.array(position, object), len(texts))
            columns = [np.fromiter(texts, object, len(texts)), positions, *arrays]
            self._rows.append(_Rows(code, *(column[filled] for column in columns)))
        return nodes

    def add_mixed(
        self, codes: Sequence[str | None], texts: Sequence[str], **columns: np.ndarray
    ) -> None:
        """As `add`, for rows in several languages."""
        number_of = dict(zip(dict.fromkeys(codes), itertools.count()))
        numbers = np.fromiter(map(number_of.__getitem__, codes), int)
        by_language = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum())
        for code, rows in zip(number_of, by_language, strict=False):
            own: dict[str, Any] = {name: column[rows] for name, column in columns.items()}
            self.add(code, _take(texts, rows), **own)

    def link(self, first: Nodes, second: Nodes) -> None:
        both = (first != _NO_NODE) & (second != _NO_NODE)
        self._edges.append((first[both], second[both]))
        self._has_links |= bool(both.any())

    def link_ids(self, first: Nodes, second: Nodes) -> None:
        self._edges.append((first, second))
        self._tatoeba_links.append((first, second))
        self._has_links |= bool(len(first))

    def build(self) -> Corpus:
        sentences, positions, nodes, slots, tatoeba_ids = {}, {}, [], {}, {}
        by_language, name_of = self._by_language()
        for language, parts in by_language.items():
            texts = _joined(part.texts for part in parts)
            places = _joined(part.positions for part in parts)
            index, kept = _numbered(_joined(part.nodes for part in parts))
            self.skipped["repeated"] += len(texts) - len(kept)
            sentences[language] = texts[kept].tolist()
            nodes.append(_joined(part.meanings for part in parts)[kept])
            # A sentence that a pair file has too still keeps its place in a list.
            placed = np.flatnonzero(places)
            found, earliest = np.unique(index[placed], return_index=True)
            kept[found] = placed[earliest]
            positions[language] = places[kept].tolist()
            own_slots = np.stack([_joined(part.slots for part in parts), index])
            slots[language] = own_slots[:, own_slots[0] != _NO_NODE]
            own_ids = np.stack([_joined(part.tatoeba_ids for part in parts), index])
            tatoeba_ids[language] = own_ids[:, own_ids[0] != _NO_NODE]
        if self._tatoeba_links:
            for language, linked in self._tatoeba_slots(tatoeba_ids).items():
                slots[language] = np.hstack([slots[language], linked])
        starts, ends = (_joined(edge[end] for edge in self._edges) for end in (0, 1))
        numbers = components(starts, ends, _joined(nodes))
        groups = dict(
            zip(sentences, np.split(numbers, np.cumsum([*map(len, nodes)])), strict=False)
        )
        lengths = {
            series: {name_of[code]: length for code, length in own.items() if code in name_of}
            for series, own in self.list_lengths.items()
        }
        about = self._has_links, dict(+self.skipped), positions, self.notices
        return Corpus(sentences, groups, *about, slots, lengths)

    def _by_language(self) -> tuple[dict[str, list[_Rows]], dict[str, str]]:
        """With the name that each of the files' codes goes by."""
        names = distinct_codes(rows.code for rows in self._rows)
        found = collections.defaultdict(list)
        for rows in self._rows:
            found[names[rows.code]].append(rows)
        chosen = narrowed(list(found), self._wanted)
        varieties = [name for name in chosen if name != base_language(name) and name in found]
        if varieties:
            self.notices.append(f"Kept apart as scripts or varieties: {', '.join(varieties)}.")
        kept = {name: found[code] for name, code in chosen.items()}
        return kept, {rows.code: name for name, parts in kept.items() for rows in parts}

    def _tatoeba_slots(self, ids: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A slot for each link whose two sentences have no other in each other's language."""
        sizes = [own.shape[1] for own in ids.values()]
        known, index = (_joined(own[place] for own in ids.values()) for place in (0, 1))
        if not len(known):
            return {}
        language = np.repeat(np.arange(len(ids)), sizes)
        links = np.stack([_joined(link[end] for link in self._tatoeba_links) for end in (0, 1)])
        by_id = np.argsort(known)
        rows = by_id[np.searchsorted(known[by_id], links[:, np.isin(links, known).all(0)])]
        # Exports list each link in both directions.
        rows = np.stack(divmod(np.unique(rows.min(0) * len(known) + rows.max(0)), len(known)))
        rows = rows[
            :, _occurs_once((rows * len(ids) + language[rows[::-1]]).ravel()).reshape(2, -1).all(0)
        ]
        slots, rows = np.tile(np.arange(1, rows.shape[1] + 1), 2), rows.ravel()
        in_order = np.argsort(rows, kind="stable")
        linked, language = np.stack([slots, index[rows]])[:, in_order], language[rows[in_order]]
        return {name: linked[:, language == number] for number, name in enumerate(ids)}


def narrowed(available: Sequence[str], wanted: Collection[str] | None) -> dict[str, str]:
    """The input's code for each language to keep. One that it lacks keeps its own."""
    chosen: dict[str, str] = {}
    for code in available if wanted is None else wanted:
        found = varieties_of(code, available) or [code]
        # Asked for `zh`, an input that has only `cmn` gives it under the name that was asked for.
        is_alias = len(found) == 1 and code == base_language(code) != base_language(found[0])
        if not is_alias:
            chosen |= {variety: variety for variety in found}
        else:
            chosen[code] = code if found[0] in [*(wanted or ()), *chosen.values()] else found[0]
    return chosen
