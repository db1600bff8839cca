"""Text to token ids, exactly as transformers does it, and words to their pieces.

Ids lie end to end in flat arrays, and all that is done to them is done to whole arrays.
"""

import abc
import copy
import functools
import importlib.util
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from jaxtyping import Int

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Screening
from jaxprobe.encoders.tokens.languages import language_token, spelling_among
from jaxprobe.encoders.tokens.tokenizer_files import AWKWARD_TEXT, TokenizerFacts
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

# Encoding objects are large, so only this many exist at a time.
_TEXTS_PER_CALL = 4096
# More characters than any text has, so that a text and a place in it make one number.
_TEXT_STRIDE = 2**32


class Tokenised(NamedTuple):
    """Distinct texts, and the items to pool from them: whole sentences, or words."""

    ids: Int[np.ndarray, "token"]
    lengths: Int[np.ndarray, "text"]
    # Empty unless the model uses them.
    languages: Sequence[str]
    # Each item is the tokens from `first` up to `stop` of one text.
    texts: Int[np.ndarray, "item"]
    first: Int[np.ndarray, "item"]
    stop: Int[np.ndarray, "item"]
    # Where there are pairs: the tokenizer's segment id for each token.
    type_ids: Int[np.ndarray, "token"] | None = None

    def sequences(self) -> list[Int[np.ndarray, "token"]]:
        return np.split(self.ids, np.cumsum(self.lengths))[:-1]


def starts_of(lengths: Int[np.ndarray, "run"]) -> Int[np.ndarray, "run"]:
    """Where runs of these lengths begin, laid end to end."""
    return np.cumsum(lengths) - lengths


def runs(starts: Int[np.ndarray, "run"], lengths: Int[np.ndarray, "run"]) -> Int[np.ndarray, "n"]:
    """`range(start, start + length)` for each, joined."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


class _Pieces(NamedTuple):
    """Whole texts with their special tokens, however long they are."""

    ids: Int[np.ndarray, "token"]
    lengths: Int[np.ndarray, "text"]
    # The characters that each token stands for. No rows unless words have been asked for.
    places: Int[np.ndarray, "token 2"]

    @classmethod
    def of(cls, ids: Sequence[list[int]], places: Iterable[list[tuple[int, int]]] = ()) -> Self:
        flatten = itertools.chain.from_iterable
        return cls(
            np.fromiter(flatten(ids), np.int32),
            np.fromiter(map(len, ids), np.int64),
            np.fromiter(flatten(flatten(places)), np.int32).reshape(-1, 2),
        )

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, texts: Int[np.ndarray, "text"]) -> "_Pieces":
        tokens = runs(starts_of(self.lengths)[texts], self.lengths[texts])
        places = self.places[tokens] if len(self.places) else self.places
        return _Pieces(self.ids[tokens], self.lengths[texts], places)


class Tokenizer(abc.ABC):
    """Cuts to `max_tokens`, special tokens included. Keeps what it screens until that is taken."""

    prompt = ""
    # The tokens that the prompt adds to a text.
    prompt_tokens = 0
    # Of the texts so far, after cutting.
    longest = 0

    def __init__(self, facts: TokenizerFacts, max_tokens: int, trial_ids: list[int]) -> None:
        self.facts, self.max_tokens = facts, max_tokens
        self.uses_language = bool(facts.language_ids)
        # Each is named only where it applies, so that other tokenizers keep their fingerprints.
        settings = {"cuts left": facts.cuts_left, "language tokens": self.uses_language}
        applied = [name for name, applies in settings.items() if applies]
        self.fingerprint = digest(facts.file_digests, trial_ids, *applied)
        self.forget()

    @abc.abstractmethod
    def _split(self, texts: Sequence[str], languages: Sequence[str], with_places: bool) -> _Pieces:
        """`languages` is empty unless the tokenizer uses them."""

    def _word_pieces(
        self, pieces: _Pieces, texts: Int[np.ndarray, "word"], spans: Int[np.ndarray, "word 2"]
    ) -> tuple[Int[np.ndarray, "word"], Int[np.ndarray, "word"]]:
        """Each word's first token in its text, and one past its last. Equal if it has none."""
        raise JaxprobeError(
            "This model gives no vectors for words: its tokenizer is written in Python, and does "
            "not tell each piece's place in the text. Those of mbert and xlmr do."
        )

    def with_prompt(self, prompt: str) -> Self:
        prompted = copy.copy(self)
        prompted.prompt, prompted.prompt_tokens = prompt, self.count(prompt.rstrip())
        prompted.forget()
        if prompted.prompt_tokens + self._special_tokens >= self.max_tokens:
            raise JaxprobeError(
                f"The prompt leaves no room for a sentence in the model's {self.max_tokens} tokens."
            )
        return prompted

    def count(self, text: str) -> int:
        """The text's own tokens, without special ones or the prompt."""
        return int(self._split([text], [""], False).lengths[0]) - self._special_tokens

    def describe(self, language: str) -> dict[str, Any]:
        """What run.json should record about how this language is tokenised."""
        return {"language_token": self._language_token(language)} if self.facts.language_ids else {}

    def notices(self, languages: Sequence[str]) -> list[str]:
        known, default = tuple(self.facts.language_ids), self.facts.default_language
        notices = list(self.facts.notices)
        if default and (unseen := [name for name in languages if not language_token(name, known)]):
            named = ", ".join(name or "text in no stated language" for name in unseen)
            notices.append(f"has no language token for {named}, and marks that as {default}.")
        return notices

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        return self.tokenise(sentences)[1]

    def take(self, sentences: Sequence[Sentence]) -> Tokenised:
        """Their ids, which it then no longer keeps."""
        return self.tokenise(sentences, keep=False)[0]

    def token_ids(self, sentences: Sequence[Sentence]) -> list[Int[np.ndarray, "token"]]:
        tokenised = self.take(sentences)
        sequences = tokenised.sequences()
        return [sequences[text] for text in tokenised.texts]

    def forget(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._held = _Pieces.of([])

    def tokenise(
        self, sentences: Sequence[Sentence], *, limit: int | None = None, keep: bool = True
    ) -> tuple[Tokenised, Screening]:
        """Texts are numbered as they first appear, whatever has been tokenised before."""
        strings, spans = (list(map(operator.itemgetter(field), sentences)) for field in (0, 2))
        keys = list(map(operator.itemgetter(0, 1), sentences)) if self.uses_language else strings
        distinct = list(dict.fromkeys(keys))
        texts = np.arange(len(keys))
        if len(distinct) < len(keys):
            texts = _look_up(dict(zip(distinct, itertools.count())), keys)
        words = np.flatnonzero(np.fromiter(map(bool, spans), bool))
        pieces = self._pieces(distinct, len(words) > 0, keep)

        facts, starts = self.facts, starts_of(pieces.lengths)
        surplus = np.maximum(pieces.lengths - (limit or self.max_tokens), 0)
        shift = surplus * facts.cuts_left
        lengths = pieces.lengths - surplus
        # The tokens between the special ones that survive cutting, numbered as before it.
        first, stop = (facts.leading + shift)[texts], (lengths + shift - facts.trailing)[texts]
        truncated = surplus[texts] > 0
        if len(words):
            begin, end = self._word_pieces(pieces, texts[words], _spans(sentences, words))
            truncated[words] = (end > begin) & ((begin < first[words]) | (end > stop[words]))
            first[words], stop[words] = begin, np.where(truncated[words], begin, end)

        unknown = np.flatnonzero(pieces.ids == facts.unknown_id)
        before, after = (np.searchsorted(unknown, starts[texts] + edge) for edge in (first, stop))
        counts = stop - first - self.prompt_tokens
        if self.prompt:  # its last token may have merged with a short text, or stand for its space
            for item in np.setdiff1d(np.flatnonzero(counts <= 1), words):
                counts[item] = self.count(strings[item])
        counts[words] = (stop - first)[words]
        is_blank = ~np.fromiter(map(bool, map(str.strip, strings)), bool)
        screening = Screening((counts <= 0) | is_blank, truncated, counts, after - before)

        cut_from = np.where(facts.cuts_left, facts.leading, lengths - facts.trailing)
        ids = np.delete(pieces.ids, runs(starts + cut_from, surplus))
        ranges = np.stack([np.zeros_like(texts), lengths[texts]])
        ranges[:, words] = first[words] - shift[texts[words]], stop[words] - shift[texts[words]]
        languages = [key[1] for key in distinct] if self.uses_language else []
        self.longest = max(self.longest, int(lengths.max(initial=0)))
        return Tokenised(ids, lengths, languages, texts, *ranges), screening

    @property
    def _special_tokens(self) -> int:
        return self.facts.leading + self.facts.trailing

    def _pieces(self, keys: list[Any], with_places: bool, keep: bool) -> _Pieces:
        """Of distinct texts, splitting only those that are not held."""
        if with_places and not len(self._held.places):
            self.forget()
        if new := list(itertools.filterfalse(self._numbers.__contains__, keys)):
            with_places |= len(self._held.places) > 0
            calls = (new[at : at + _TEXTS_PER_CALL] for at in range(0, len(new), _TEXTS_PER_CALL))
            parts = [self._split_keys(some, with_places) for some in calls]
            self._held = _Pieces.joined([self._held, *parts])
            self._numbers.update(zip(new, itertools.count(len(self._numbers))))
        held, numbers = self._held, _look_up(self._numbers, keys)
        if not keep:
            is_left = np.ones(len(self._numbers), bool)
            is_left[numbers] = False
            left = itertools.compress(self._numbers, is_left.tolist())
            self._numbers = dict(zip(left, itertools.count()))
            self._held = held.select(np.flatnonzero(is_left))
        return held.select(numbers)

    def _split_keys(self, keys: list[Any], with_places: bool) -> _Pieces:
        texts, languages = zip(*keys, strict=True) if self.uses_language else (keys, ())
        prompted = [self.prompt + text for text in texts] if self.prompt else texts
        pieces = self._split(prompted, languages, with_places)
        if known := self.facts.language_ids:
            # The tokenizer has marked every text with its one `src_lang`, at the start or the end.
            at_start = pieces.ids[0] == known[self._language_token("")] and self.facts.leading
            marks = starts_of(pieces.lengths) + (0 if at_start else pieces.lengths - 1)
            ids = {language: known[self._language_token(language)] for language in set(languages)}
            pieces.ids[marks] = _look_up(ids, languages)
        return pieces

    def _language_token(self, language: str) -> str:
        found = language_token(language, tuple(self.facts.language_ids))
        return found or str(self.facts.default_language)


def _look_up(numbers: dict[Any, int], keys: Sequence[Any]) -> Int[np.ndarray, "key"]:
    return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))


def _spans(
    sentences: Sequence[Sentence], words: Int[np.ndarray, "word"]
) -> Int[np.ndarray, "word 2"]:
    chosen = [sentences[word] for word in words.tolist()]
    spans = np.array([word.span for word in chosen], np.int64)
    sizes = np.array([len(word.text) for word in chosen])
    if (is_bad := (spans[:, 0] < 0) | (spans[:, 0] >= spans[:, 1]) | (spans[:, 1] > sizes)).any():
        text, _, span, *_ = chosen[is_bad.argmax()]
        raise JaxprobeError(f"The span {span} is not a stretch of the characters of {text!r}.")
    return spans


class FastTokenizer(Tokenizer):
    """One that the tokenizers library runs."""

    def __init__(self, splitter: Any, facts: TokenizerFacts, max_tokens: int) -> None:
        self._splitter = splitter
        splitter.encode_special_tokens = facts.splits_special_tokens
        splitter.enable_truncation(max_tokens)
        super().__init__(facts, max_tokens, splitter.encode(AWKWARD_TEXT).ids)
        splitter.no_truncation()

    def _split(self, texts: Sequence[str], languages: Sequence[str], with_places: bool) -> _Pieces:
        split = self._splitter.encode_batch if with_places else self._splitter.encode_batch_fast
        encodings = split(texts)
        places = (encoding.offsets for encoding in encodings) if with_places else ()
        return _Pieces.of([encoding.ids for encoding in encodings], places)

    def _word_pieces(
        self, pieces: _Pieces, texts: Int[np.ndarray, "word"], spans: Int[np.ndarray, "word 2"]
    ) -> tuple[Int[np.ndarray, "word"], Int[np.ndarray, "word"]]:
        """A word's pieces are those that hold any of its characters."""
        present = np.unique(pieces.ids)
        spellings = self._splitter.decode_batch(present[:, None].tolist(), False)
        # A bare word marker holds none, though some tokenizers place it on the next character.
        blank = present[[not spelling.replace("▁", "").strip() for spelling in spellings]]
        has_text = (pieces.places[:, 1] > pieces.places[:, 0]) & ~np.isin(pieces.ids, blank)
        tokens = np.flatnonzero(has_text)
        owners = np.repeat(np.arange(len(pieces.lengths)), pieces.lengths)[tokens]
        places = np.maximum.accumulate(pieces.places[tokens] + _TEXT_STRIDE * owners[:, None])
        wanted = spans + len(self.prompt) + _TEXT_STRIDE * texts[:, None]
        low = np.searchsorted(places[:, 1], wanted[:, 0], "right")
        high = np.searchsorted(places[:, 0], wanted[:, 1], "left")
        found, starts = high > low, starts_of(pieces.lengths)[texts]
        first, stop = np.zeros((2, len(texts)), np.int64)
        first[found] = tokens[low[found]] - starts[found]
        stop[found] = tokens[high[found] - 1] + 1 - starts[found]
        return first, stop


class PythonTokenizer(Tokenizer):
    """One that is written in Python, such as PhoBERT's."""

    def __init__(self, splitter: Any, facts: TokenizerFacts, max_tokens: int) -> None:
        self._splitter = splitter
        super().__init__(facts, max_tokens, splitter.encode(AWKWARD_TEXT))

    def _split(self, texts: Sequence[str], languages: Sequence[str], with_places: bool) -> _Pieces:
        pairs = itertools.zip_longest(texts, languages, fillvalue="")
        ids = (self._splitter.convert_tokens_to_ids(self._spellings(*pair)) for pair in pairs)
        return _Pieces.of(list(map(self._splitter.build_inputs_with_special_tokens, ids)))

    def _spellings(self, text: str, language: str) -> list[str]:
        return self._splitter.tokenize(text)


# The languages that Moses cannot split: each one's module, and the package that holds it.
_SEGMENTERS = {"zh": ("rjieba", "rjieba"), "th": ("pythainlp",) * 2, "ja": ("Mykytea", "kytea")}
_DEFAULT_RULES = "en"


class XlmTokenizer(PythonTokenizer):
    def __init__(
        self, splitter: Any, facts: TokenizerFacts, max_tokens: int, languages: tuple[str, ...]
    ) -> None:
        self._languages = languages or tuple(splitter.lang2id or ())
        splitter.lang2id = None  # or it logs an error for every sentence of an unseen language
        super().__init__(splitter, facts, max_tokens)
        self.uses_language = True
        self._split_words = splitter._tokenize
        self._rules = functools.cache(self._choose_rules)

    def describe(self, language: str) -> dict[str, Any]:
        return {"word_rules": self._rules(language)}

    def _spellings(self, text: str, language: str) -> list[str]:
        # Every public method drops `lang`, so it is bound to the private one that they call.
        self._splitter._tokenize = functools.partial(self._split_words, lang=self._rules(language))
        return super()._spellings(text, language)

    def _choose_rules(self, language: str) -> str:
        seen = spelling_among(language, self._languages)
        segmented = spelling_among(language, tuple(_SEGMENTERS))
        if segmented and self._languages and not seen:
            return _DEFAULT_RULES  # the model never saw what that segmenter makes
        rules = seen or segmented or language.partition("-")[0] or _DEFAULT_RULES
        if rules in _SEGMENTERS and not importlib.util.find_spec(_SEGMENTERS[rules][0]):
            raise JaxprobeError(
                f"XLM needs a word segmenter for {language!r}: pip install {_SEGMENTERS[rules][1]}"
            )
        return rules


def make_tokenizer(splitter: Any, facts: TokenizerFacts, max_tokens: int) -> Tokenizer:
    is_fast = isinstance(splitter, tokenizers.Tokenizer)
    return (FastTokenizer if is_fast else PythonTokenizer)(splitter, facts, max_tokens)
