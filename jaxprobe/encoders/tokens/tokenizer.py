"""Sentences, pairs and conversations to token ids, and words to their pieces."""

import abc
import copy
import functools
import importlib.util
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Screening
from jaxprobe.encoders.tokens.chat import ChatTemplate
from jaxprobe.encoders.tokens.languages import language_token, spelling_among
from jaxprobe.encoders.tokens.layout import FIRST, SECOND, Layout, Pieces, Template, runs, starts_of
from jaxprobe.encoders.tokens.places import Places
from jaxprobe.encoders.tokens.tokenizer_files import AWKWARD_TEXT, TokenizerFacts
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

# Encoding objects are large, so only this many are made at a time.
_TEXTS_PER_CALL = 4096
_SINGLE, _PAIR, _CHAT = range(3)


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


class _Held:
    """The pieces of strings that have been split. A look-up costs only what it asks for."""

    def __init__(self, parts: Iterable[Pieces], unknown_id: int | None) -> None:
        self.pieces = Pieces(*map(np.concatenate, zip(Pieces.of([]), *parts, strict=True)))
        self.starts = starts_of(self.pieces.lengths)
        self.unknown = np.flatnonzero(self.pieces.ids == unknown_id)

    def select(self, strings: Int[np.ndarray, "string"]) -> Pieces:
        ids, lengths, places = self.pieces
        tokens = runs(self.starts[strings], lengths[strings])
        return Pieces(ids[tokens], lengths[strings], places[tokens])


class _Reading(NamedTuple):
    """How some sentences are read. The fields are `Tokenised`'s, but for the tokens."""

    layout: Layout
    languages: Sequence[str]
    texts: Int[np.ndarray, "item"]
    ranges: Int[np.ndarray, "2 item"]
    has_pairs: bool
    screening: Screening


class Tokenizer(abc.ABC):
    """Cuts to `max_tokens`, special tokens included. Keeps what it screens until that is taken."""

    prompt = ""
    chats = False
    # The tokens that the prompt and the chat template add to a text.
    prompt_tokens = 0
    # Of the texts so far, after cutting.
    longest = 0
    _is_fast = False

    def __init__(self, facts: TokenizerFacts, max_tokens: int, trial_ids: list[int]) -> None:
        self.facts, self.max_tokens = facts, max_tokens
        self.uses_language = bool(facts.language_ids)
        # Each is named only where it applies, so that other tokenizers keep their fingerprints.
        settings = {
            "cuts left": facts.cuts_left,
            "language tokens": self.uses_language,
            "splits as its file says": facts.was_restored,
        }
        applied = [name for name, applies in settings.items() if applies]
        self.fingerprint = digest(facts.file_digests, trial_ids, *applied)
        self.forget()

    @abc.abstractmethod
    def spell(self, ids: Sequence[int]) -> list[str]:
        """Each piece as text."""

    @abc.abstractmethod
    def _split(self, texts: Sequence[str], languages: Sequence[str], with_places: bool) -> Pieces:
        """`languages` is empty unless the tokenizer uses them."""

    def word_ids(self, sentences: Sequence[Sentence]) -> Int[np.ndarray, "token"]:
        """For each token of some plain, uncut sentences, the tokenizer's own word, or -1."""
        raise JaxprobeError(
            "This model's tokenizer does not tell which pieces form a word, as pll_word_l2r needs. "
            "Choose the scoring pll."
        )

    @property
    def _places(self) -> Places:
        raise JaxprobeError(
            "This model gives no vectors for words: its tokenizer is written in Python, and does "
            "not tell each piece's place in the text. Those of mbert and xlmr do."
        )

    def with_prompt(self, prompt: str) -> Self:
        return self._changed(prompt, self.chats)

    def with_chat(self) -> Self:
        """The same tokenizer, reading each sentence as a user's message."""
        return self._changed(self.prompt, chats=True)

    def count(self, text: str) -> int:
        """The text's own tokens, without the prompt or any that are added."""
        return int(self._split([text], [""], False).lengths[0])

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
        return self._read(sentences, self.max_tokens, keep=True).screening

    def take(self, sentences: Sequence[Sentence]) -> Tokenised:
        """Their ids, which it then no longer keeps."""
        return self.tokenise(sentences, keep=False)[0]

    def token_ids(self, sentences: Sequence[Sentence]) -> list[Int[np.ndarray, "token"]]:
        tokenised = self.take(sentences)
        sequences = tokenised.sequences()
        return [sequences[text] for text in tokenised.texts]

    def forget(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._held = _Held([], None)

    def tokenise(
        self, sentences: Sequence[Sentence], *, limit: int | None = None, keep: bool = True
    ) -> tuple[Tokenised, Screening]:
        """Texts are numbered as they first appear, whatever has been tokenised before."""
        layout, languages, texts, (first, stop), has_pairs, screening = self._read(
            sentences, limit or self.max_tokens, keep
        )
        types = layout.type_ids() if has_pairs and self.facts.gives_types else None
        lengths = layout.text_lengths
        return Tokenised(layout.tokens(), lengths, languages, texts, first, stop, types), screening

    def keys(self, sentences: Sequence[Sentence], language_key: Callable[[str], str]) -> bytes:
        """As `Encoder.keys`. A key names any step of the reading that the fingerprint does not."""
        steps = [""] * len(sentences)
        special = {piece for ids, _ in self.facts.templates for piece in ids if piece >= 0}
        marks = self.spell(sorted(special | {*self.facts.language_ids.values()}))
        pattern = re.compile("|".join(re.escape(mark.strip()) for mark in marks) or "(?!)", re.I)
        marked = [at for at, one in enumerate(sentences) if pattern.search(self.prompt + one.text)]
        reading = self._read([sentences[at] for at in marked], self.max_tokens, keep=True)
        for at in itertools.compress(marked, reading.layout.doubles[reading.texts, 0].tolist()):
            steps[at] = "|own special tokens"
        if (words := np.flatnonzero(_has(sentences, "span")).tolist()) and not self.chats:
            for at in itertools.compress(words, self._moved([sentences[at] for at in words])):
                steps[at] += "|mended offsets"
        template = "|" + digest(self.facts.chat)
        for at in np.flatnonzero(_has(sentences, "messages")).tolist():
            steps[at] = template
        pairs = zip(sentences, steps, strict=True)
        return b"".join([one.key(language_key(one.language) + step) for one, step in pairs])

    def _moved(self, words: Sequence[Sentence]) -> Bool[np.ndarray, "word"]:
        """Which words have other pieces than the tokenizer's own offsets would give them."""
        return np.zeros(len(words), bool)

    def _changed(self, prompt: str, chats: bool) -> Self:
        changed = copy.copy(self)
        changed.prompt, changed.chats = prompt, chats
        changed.forget()
        added = (
            ChatTemplate(self.facts.chat, prompt).text(Sentence("")) if chats else prompt.rstrip()
        )
        changed.prompt_tokens = self.count(added)
        if changed.prompt_tokens + self.facts.leading + self.facts.trailing >= self.max_tokens:
            raise JaxprobeError(
                f"The {'chat template' if chats else 'prompt'} leaves no room for a sentence in "
                f"the model's {self.max_tokens} tokens."
            )
        return changed

    def _strings(
        self,
        distinct: Sequence[Sentence],
        words: Sequence[Sentence],
        owners: Int[np.ndarray, "word"],
    ) -> tuple[list[str], Int[np.ndarray, "word 2"]]:
        """Each first sentence with its prompt and chat template, and each word's span in that."""
        strings, spans = [self.prompt + one.text for one in distinct], _spans(words)
        is_chat, placed = _has(distinct, "messages") | self.chats, spans + len(self.prompt)
        if is_chat.any():
            chat = ChatTemplate(self.facts.chat, self.prompt)
            for text in np.flatnonzero(is_chat).tolist():
                strings[text] = chat.text(distinct[text])
            for word in np.flatnonzero(is_chat[owners]).tolist():
                placed[word] = chat.span(words[word], strings[owners[word]], spans[word])
        return strings, placed

    def _read(self, sentences: Sequence[Sentence], limit: int, keep: bool) -> _Reading:
        distinct, texts = self._distinct(sentences)
        words = np.flatnonzero(_has(sentences, "span"))
        owners = texts[words]
        strings, spans = self._strings(distinct, [sentences[at] for at in words.tolist()], owners)
        is_pair = np.fromiter((one.text2 is not None for one in distinct), bool, len(distinct))
        pairs = list(itertools.compress(distinct, is_pair.tolist()))
        languages = [one.language for one in distinct + pairs] if self.uses_language else []
        seconds = [one.text2 or "" for one in pairs]
        places = self._places if len(words) else None
        held, numbers = self._hold(strings + seconds, languages, places is not None, keep)
        numbers, second_numbers = np.split(numbers, [len(distinct)])
        languages = languages[: len(distinct)]
        starts, lengths = np.zeros((2, len(distinct), 2), np.int64)
        for table, source in ((starts, held.starts), (lengths, held.pieces.lengths)):
            table[:, 0], table[is_pair, 1] = source[numbers], source[second_numbers]
        kinds = np.select(
            [_has(distinct, "messages") | self.chats, is_pair], [_CHAT, _PAIR], _SINGLE
        )
        layout = Layout(held.pieces.ids, starts, lengths, *self._templates(kinds, languages))
        lost = layout.cut(limit, self.facts.cuts_left, favours_first=not self._is_fast)[texts]
        self.longest = max(self.longest, int(layout.text_lengths.max(initial=0)))

        # Each item's own tokens among those held, in its first sentence and in its second.
        first, stop = layout.starts[texts], (layout.starts + layout.lengths)[texts]
        counts = stop - first + layout.doubles[texts]
        counts[:, 0] -= self.prompt_tokens
        if self.prompt_tokens:  # its last token may have merged with a short text, or be its space
            for item in np.setdiff1d(np.flatnonzero(counts[:, 0] <= 1), words):
                counts[item, 0] = self.count(sentences[item].text)
        empty = (counts[:, 0] <= 0) | (is_pair[texts] & (counts[:, 1] <= 0))
        truncated, shared = lost.any(1), np.zeros(len(texts), bool)
        ranges = np.stack([np.zeros_like(texts), layout.text_lengths[texts]])
        if places:
            begin, end, shared[words] = places.of_words(
                held.select(numbers), strings, owners, spans
            )
            begin, end = (held.starts[numbers[owners]] + edge for edge in (begin, end))
            is_outside = begin < first[words, 0] if self.facts.cuts_left else end > stop[words, 0]
            truncated[words] = (end > begin) & is_outside & (lost[words, 0] > 0)
            end = np.where(truncated[words], begin, end)
            ranges[:, words] = (
                np.stack([begin, end]) - first[words, 0] + layout.special_lengths[owners, 0]
            )
            first[words, 0], stop[words, 0], stop[words, 1] = begin, end, first[words, 1]
            counts[words, 0], counts[words, 1], empty[words] = end - begin, 0, end == begin
        unknown = np.searchsorted(held.unknown, stop) - np.searchsorted(held.unknown, first)
        screening = Screening(empty, truncated, counts.sum(1), unknown.sum(1), shared & ~empty)
        return _Reading(layout, languages, texts, ranges, bool(pairs), screening)

    def _distinct(
        self, sentences: Sequence[Sentence]
    ) -> tuple[list[Sentence], Int[np.ndarray, "item"]]:
        """A sentence for each text that the model must read, and each item's text."""
        fields = ["text", "language"] if self.uses_language else ["text"]
        if {*map(operator.attrgetter("text2", "messages"), sentences)} - {(None, ())}:
            fields += ["text2", "messages"]
        keys = list(map(operator.attrgetter(*fields), sentences))
        distinct = dict(zip(keys, sentences, strict=True))
        if len(distinct) == len(keys):
            return list(sentences), np.arange(len(keys))
        return list(distinct.values()), _look_up(dict(zip(distinct, itertools.count())), keys)

    def _hold(
        self, strings: list[str], languages: list[str], with_places: bool, keep: bool
    ) -> tuple[_Held, Int[np.ndarray, "string"]]:
        """Splits only those that are not held."""
        if with_places and not len(self._held.pieces.places):
            self.forget()
        with_places |= len(self._held.pieces.places) > 0
        keys: list[Any] = list(zip(strings, languages, strict=True)) if languages else strings

        def split(some: list[Any]) -> Pieces:
            texts, own_languages = zip(*some, strict=True) if languages else (some, ())
            return self._split(texts, own_languages, with_places)

        if new := list(dict.fromkeys(itertools.filterfalse(self._numbers.__contains__, keys))):
            calls = (new[at : at + _TEXTS_PER_CALL] for at in range(0, len(new), _TEXTS_PER_CALL))
            # The library frees the GIL, so one call's ids are gathered while the next call runs.
            with ThreadPoolExecutor(2 if self._is_fast else 1) as threads:
                parts = [self._held.pieces, *threads.map(split, calls)]
            self._numbers.update(zip(new, itertools.count(len(self._held.starts))))
            self._held = _Held(parts, self.facts.unknown_id)
        held, numbers = self._held, _look_up(self._numbers, keys)
        if not keep:
            for key in keys:
                self._numbers.pop(key, None)
            if not self._numbers:
                self.forget()
        return held, numbers

    def _templates(
        self, kinds: Int[np.ndarray, "text"], languages: Sequence[str]
    ) -> tuple[list[Template], Int[np.ndarray, "text"]]:
        """A template for each kind of text in each language, and each text's."""
        templates = [*map(Template._make, self.facts.templates), Template([FIRST, SECOND], [0, 0])]
        if not (known := self.facts.language_ids):
            return templates, kinds
        # The tokenizer's own templates mark every text with its one `src_lang`.
        default, present = known[self._language_token("")], list(dict.fromkeys(languages))
        marked = [
            Template([known[token] if piece == default else piece for piece in ids], types)
            for token in map(self._language_token, present)
            for ids, types in templates
        ]
        rows = _look_up(dict(zip(present, itertools.count())), languages)
        return marked, rows * len(templates) + kinds

    def _language_token(self, language: str) -> str:
        found = language_token(language, tuple(self.facts.language_ids))
        return found or str(self.facts.default_language)


def _has(sentences: Sequence[Sentence], field: str) -> Bool[np.ndarray, "sentence"]:
    return np.fromiter(map(bool, map(operator.attrgetter(field), sentences)), bool, len(sentences))


def _look_up(numbers: dict[Any, int], keys: Sequence[Any]) -> Int[np.ndarray, "key"]:
    return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))


def _spans(words: Sequence[Sentence]) -> Int[np.ndarray, "word 2"]:
    spans = np.array([word.span for word in words], np.int64).reshape(-1, 2)
    sizes = np.array([len(word.text) for word in words])
    if (is_bad := (spans[:, 0] < 0) | (spans[:, 0] >= spans[:, 1]) | (spans[:, 1] > sizes)).any():
        text, _, span, *_ = words[int(is_bad.argmax())]
        raise JaxprobeError(f"The span {span} is not a stretch of the characters of {text!r}.")
    return spans


class FastTokenizer(Tokenizer):
    """One that the tokenizers library runs."""

    _is_fast = True

    def __init__(self, splitter: Any, facts: TokenizerFacts, max_tokens: int) -> None:
        self._splitter = splitter
        # The strings whose offsets were wrong.
        self._mended: set[str] = set()
        trial = splitter.encode(AWKWARD_TEXT).ids
        del trial[max_tokens - facts.trailing : len(trial) - facts.trailing]
        super().__init__(facts, max_tokens, trial)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self._splitter.decode_batch([[int(piece)] for piece in ids], False)

    def word_ids(self, sentences: Sequence[Sentence]) -> Int[np.ndarray, "token"]:
        reading = self._read(sentences, self.max_tokens, keep=True)
        texts = [self.prompt + sentence.text for sentence in sentences]
        words: list[int] = []
        for encoding, text in zip(
            self._splitter.encode_batch(texts, add_special_tokens=False), reading.texts, strict=True
        ):
            skipped, length = reading.layout.skipped[text, 0], reading.layout.lengths[text, 0]
            own = encoding.word_ids[skipped : skipped + length]
            words += [-1] * self.facts.leading + own + [-1] * self.facts.trailing
        return np.array(words, np.int64)

    @functools.cached_property
    def _places(self) -> Places:
        return Places(self._splitter, self.facts.unknown_id)

    def _moved(self, words: Sequence[Sentence]) -> Bool[np.ndarray, "word"]:
        self.screen(self._distinct(words)[0])  # which checks any offsets that are not held
        moved = np.array([self.prompt + word.text in self._mended for word in words])
        suspects = list(itertools.compress(words, moved))
        distinct, owners = self._distinct(suspects)
        strings, spans = self._strings(distinct, suspects, owners)
        encodings = self._splitter.encode_batch(strings, add_special_tokens=False)
        claimed = Pieces.of([one.ids for one in encodings], (one.offsets for one in encodings))
        before, after = (
            self._places.of_words(pieces, strings, owners, spans)[:2]
            for pieces in (claimed, self._split(strings, [], with_places=True))
        )
        moved[moved] = np.not_equal(before, after).any(0)
        return moved

    def _split(self, texts: Sequence[str], languages: Sequence[str], with_places: bool) -> Pieces:
        split = self._splitter.encode_batch if with_places else self._splitter.encode_batch_fast
        encodings = split(texts, add_special_tokens=False)
        ids, places = [encoding.ids for encoding in encodings], []
        for text, own, encoding in zip(texts, ids, encodings, strict=True) if with_places else ():
            claimed = encoding.offsets
            places.append(self._places.checked(text, own, claimed))
            if places[-1] is not claimed:
                self._mended.add(text)
        return Pieces.of(ids, places)


class PythonTokenizer(Tokenizer):
    """One that is written in Python, such as PhoBERT's."""

    def __init__(self, splitter: Any, facts: TokenizerFacts, max_tokens: int) -> None:
        self._splitter = splitter
        super().__init__(facts, max_tokens, splitter.encode(AWKWARD_TEXT))

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self._splitter.decode([int(piece)]) for piece in ids]

    def _split(self, texts: Sequence[str], languages: Sequence[str], with_places: bool) -> Pieces:
        pairs = itertools.zip_longest(texts, languages, fillvalue="")
        return Pieces.of(
            [self._splitter.convert_tokens_to_ids(self._spellings(*pair)) for pair in pairs]
        )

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
