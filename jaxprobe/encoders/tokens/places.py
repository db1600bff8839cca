"""Where each piece lies in its text, and so which pieces are a word's.

A tokenizer's offsets can be wrong: SentencePiece's all shift after a control character that opens
the text, and RoBERTa's can lose a word's first letter. So each piece is checked against the
characters that it claims. Both are compared as ink: normalised UTF-8 without the spaces.
"""

import bisect
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.encoders.tokens.layout import Pieces, starts_of

Place = tuple[int, int]
# More characters than any text has, so that a text and a place in it make one number.
_TEXT_STRIDE = 2**32
_REMEMBERED = 2**18
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level pieces spell a printable byte as itself, and the others with letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = dict(enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256))


class Places:
    def __init__(self, splitter: Any, unknown_id: int | None) -> None:
        self._splitter, self._unknown_id = splitter, unknown_id
        self._normaliser, self._added = splitter.normalizer, splitter.get_added_tokens_decoder()
        stage = splitter.pre_tokenizer
        self._is_byte_level = stage is not None and b'"ByteLevel"' in stage.__getstate__()
        self._ink = functools.lru_cache(_REMEMBERED)(self._text_ink)
        self._fits = functools.lru_cache(_REMEMBERED)(self._claim_fits)

    def checked(self, text: str, ids: list[int], claimed: list[Place]) -> list[Place]:
        """`claimed` if the text bears it out, and otherwise the places where the pieces are."""
        if all(map(self._fits, ids, [text[start:end] for start, end in claimed])):
            return claimed
        return self._search(text, ids, claimed)

    def of_words(
        self,
        pieces: Pieces,
        strings: Sequence[str],
        owners: Int[np.ndarray, "word"],
        spans: Int[np.ndarray, "word 2"],
    ) -> tuple[Int[np.ndarray, "word"], Int[np.ndarray, "word"], Bool[np.ndarray, "word"]]:
        """The first piece that holds any of a word's characters, and one past the last.

        They are equal if it has none. Also, whether those pieces hold anything else.
        """
        present = np.unique(pieces.ids)
        spellings = self._splitter.decode_batch(present[:, None].tolist(), False)
        # A bare word marker holds none, though some tokenizers place it on the next character.
        blank = present[[not spelling.replace("▁", "").strip() for spelling in spellings]]
        has_text = (pieces.places[:, 1] > pieces.places[:, 0]) & ~np.isin(pieces.ids, blank)
        tokens = np.flatnonzero(has_text)
        string_of = np.repeat(np.arange(len(pieces.lengths)), pieces.lengths)[tokens]
        places = np.maximum.accumulate(pieces.places[tokens] + _TEXT_STRIDE * string_of[:, None])
        wanted = spans + _TEXT_STRIDE * owners[:, None]
        low = np.searchsorted(places[:, 1], wanted[:, 0], "right")
        high = np.searchsorted(places[:, 0], wanted[:, 1], "left")
        found = (high > low) & (spans[:, 1] > spans[:, 0])
        starts = starts_of(pieces.lengths)[owners[found]]
        first, stop = np.zeros((2, len(owners)), np.int64)
        first[found], stop[found] = (
            tokens[low[found]] - starts,
            tokens[high[found] - 1] + 1 - starts,
        )

        held = spans.copy()
        held[found] = (
            np.stack([places[low[found], 0], places[high[found] - 1, 1]], 1) % _TEXT_STRIDE
        )
        shared = (held[:, 0] < spans[:, 0]) | (held[:, 1] > spans[:, 1])
        shared[shared] = [
            bool(self._ink((strings[owner][before:start] + strings[owner][end:after]).strip()))
            for owner, before, after, start, end in np.c_[owners, held, spans][shared].tolist()
        ]
        return first, stop, shared

    def _text_ink(self, text: str) -> bytes:
        return _without_spaces(
            (self._normaliser.normalize_str(text) if self._normaliser else text).encode()
        )

    def _piece_ink(self, piece: int) -> bytes:
        """Empty for the unknown piece, which may stand for anything."""
        if piece == self._unknown_id:
            return b""
        if piece in self._added:
            return self._ink(self._added[piece].content)
        spelling, model = self._splitter.id_to_token(piece), self._splitter.model
        if byte := _BYTE_PIECE.fullmatch(spelling):
            return _without_spaces(bytes.fromhex(byte[1]))
        spelling = spelling.removeprefix(getattr(model, "continuing_subword_prefix", "") or "")
        spelling = spelling.removesuffix(getattr(model, "end_of_word_suffix", "") or "")
        if self._is_byte_level:
            return _without_spaces(spelling.translate(_BYTE_OF).encode("latin-1", "ignore"))
        return _without_spaces(spelling.encode())

    def _claim_fits(self, piece: int, claim: str) -> bool:
        if piece == self._unknown_id:
            return bool(self._ink(claim))
        ink = self._piece_ink(piece)
        return ink in self._ink(claim) or ink in claim.encode()

    def _search(self, text: str, ids: list[int], claimed: list[Place]) -> list[Place]:
        """Finds each piece after the last. If one is not there, none has a place."""
        # Characters that are normalised together, such as a letter and its accent, stay together.
        edges = [0]
        for at in range(1, len(text)):
            unit, character = text[edges[-1] : at], text[at]
            if self._ink(unit + character) == self._ink(unit) + self._ink(character):
                edges.append(at)
        units = list(zip(edges, [*edges[1:], len(text)], strict=True))
        inks = [self._ink(text[start:end]) for start, end in units]
        ink = b"".join(inks)
        unit_of = [unit for unit, own in zip(units, inks, strict=True) for _ in own]
        gaps = [at for at in range(1, len(ink)) if unit_of[at][0] > unit_of[at - 1][1]]

        # An unknown piece is left open until the next piece shows where it ends.
        stretches: list[list[int]] = []
        at, unknown = 0, None
        for piece, (claim, _) in zip(ids, claimed, strict=True):
            wanted, is_unknown = self._piece_ink(piece), piece == self._unknown_id
            if unknown and is_unknown:
                at = gaps[bisect.bisect(gaps, at)] if gaps and gaps[-1] > at else at
            elif unknown and wanted:  # or it could be found inside the unknown word
                at = max(at, bisect.bisect_left(unit_of, (claim, 0)))
            if (at := ink.find(wanted, at)) < 0:
                return [(0, 0)] * len(ids)
            if unknown and (wanted or is_unknown):
                unknown[1], unknown = at, None
            stretches.append([at, len(ink) if is_unknown else at + len(wanted)])
            unknown = stretches[-1] if is_unknown else unknown
            at += len(wanted)
        return [
            (unit_of[start][0], unit_of[stop - 1][1]) if stop > start else (0, 0)
            for start, stop in stretches
        ]


def _without_spaces(spelling: bytes) -> bytes:
    return b"".join(spelling.replace("▁".encode(), b"").split())
