"""A model's own predictions: scores under edits, the logit lens, and how often neurons fire.

Pseudo-log-likelihood is from Salazar et al. 2020, and its word-l2r form from Kauf & Ivanova 2023.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncodedBatch, Encoder, Readout
from jaxprobe.encoders.edits import FIRING, STREAM, Edit, Edits, Variant
from jaxprobe.encoders.tokens.tokenizer import Tokenised
from jaxprobe.encoders.transformer import Predictions, PretrainedEncoder
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.hashing import digest

Scoring = Literal["sentence", "pll_word_l2r", "pll", "masked_word"]
# Pseudo-log-likelihood copies a sentence for each token, so sentences are taken in lots.
_TOKENS_PER_LOT = 2**20
# States wait for the head until they take this much, so that its batches are full.
_WAITING_BYTES = 2**25


class Where(NamedTuple):
    """The tokens to edit: a word's, those at which a word is predicted, all words', or all."""

    kind: Literal["word", "prediction", "words", "tokens"] = "tokens"
    # The word in each sentence. By default, the sentence's own span.
    spans: Sequence[tuple[int, int] | None] | None = None


_EVERY_TOKEN = Where()


class Lens(NamedTuple):
    sentences: Int[np.ndarray, "token"]
    tokens: Int[np.ndarray, "token"]
    log_probabilities: Float[np.ndarray, "layer token"]
    # From 1.
    ranks: Int[np.ndarray, "layer token"]
    best: Int[np.ndarray, "layer token"]


class _Reading(NamedTuple):
    """A sentence that can be scored."""

    number: int
    language: str
    ids: list[int]
    scored: range
    edited: range
    # For pll_word_l2r: the word that each token is a piece of.
    words: list[int]


class _Text(NamedTuple):
    """What the model reads. Equal ones are run once."""

    ids: tuple[int, ...]
    language: str
    edited: range
    # The first sentence that has the same offsets in every edit.
    twin: int = 0


class _Lot(NamedTuple):
    texts: list[_Text]
    # An item is a position at which the head is applied. It has room for a minimal pair's forms.
    items: Tokenised
    targets: Int[np.ndarray, "item 2"]
    # Each scored token's sentence, and its place among the flattened targets.
    sentences: Int[np.ndarray, "token"]
    places: Int[np.ndarray, "token"]


class Scorer:
    """Scores a sentence, or its word if it has a span. What cannot be scored gets NaN."""

    def __init__(self, encoder: Encoder, scoring: str | None = None) -> None:
        if not isinstance(encoder, PretrainedEncoder):
            raise JaxprobeError("Only a Hugging Face language model gives probabilities.")
        head = encoder.head_fingerprint()
        self._encoder, self._facts = encoder, encoder.tokenizer.facts
        suitable = get_args(Scoring)[:1] if encoder.causal else get_args(Scoring)[1:]
        self.scoring = scoring or suitable[0]
        if self.scoring not in get_args(Scoring):
            raise unknown("scoring", scoring, get_args(Scoring))
        if self.scoring not in suitable:
            kind, others = "causal" if encoder.causal else "masked", " or ".join(suitable)
            raise JaxprobeError(
                f"The scoring `{scoring}` does not suit a {kind} model. Choose {others}."
            )
        # The token that scoring puts in: at the start of a text, or in place of a piece.
        self._special = self._facts.start_id if encoder.causal else self._facts.mask_id
        if self._special is None and not (encoder.causal and self._facts.leading):
            kind = "start" if encoder.causal else "mask"
            raise JaxprobeError(f"The model's tokenizer has no {kind} token, which scoring needs.")
        self.fingerprint = digest(head, encoder.arithmetic, self.scoring, self._special)
        self.spell = encoder.tokenizer.spell

    def can_score(
        self, sentences: Sequence[Sentence], where: Where = _EVERY_TOKEN
    ) -> Bool[np.ndarray, "sentence"]:
        """False where it is empty or too long, or a `masked_word` is not one known piece."""
        return self.counts(sentences, where) > 0

    def counts(
        self, sentences: Sequence[Sentence], where: Where = _EVERY_TOKEN
    ) -> Int[np.ndarray, "sentence"]:
        """How many pieces each score sums over."""
        counts = np.zeros(len(sentences), int)
        for reading in self._read(sentences, where):
            counts[reading.number] = len(reading.scored)
        return counts

    def score(
        self,
        sentences: Sequence[Sentence],
        variants: Sequence[Variant] = ((),),
        where: Where = _EVERY_TOKEN,
    ) -> Float[np.ndarray, "variant sentence"]:
        """Log-probabilities, summed over tokens, under each variant's edits."""
        twins = self._twins(variants, len(sentences))
        scores = np.full((len(variants), len(sentences)), np.nan)
        for lot in self._lots(self._read(sentences, where), where, twins):
            first, stop, owners = np.array(
                [(text.edited.start, text.edited.stop, text.twin) for text in lot.texts]
            ).T
            reached = self._reached(variants, lot.items, first, stop)
            run = np.flatnonzero(reached.any(1))
            edits = Edits(
                [variants[n] for n in run.tolist()], first, stop, owners, where.kind == "word"
            )
            values = np.zeros((len(variants), *lot.targets.shape))
            found = self._predict(lot, [self._encoder.depth], edits, reached[run])
            values[run] = found.log_probabilities
            if not reached.all():
                plain = next(number for number, variant in enumerate(variants) if not variant)
                values = np.where(reached[..., None], values, values[plain])
            scores[:, lot.sentences] = 0
            for own, row in zip(values, scores, strict=True):
                np.add.at(row, lot.sentences, own.ravel()[lot.places])
        return scores

    def lens(self, sentences: Sequence[Sentence], layers: Sequence[int]) -> Lens:
        """What the final norm and the head make of each layer, for each token that is scored."""
        self._encoder.check_layers(layers)
        distinct, order = np.unique(layers, return_inverse=True)
        none = np.zeros((len(layers), 0), int)
        parts = [Lens(none[0], none[0], none.astype(np.float32), none, none)]
        for lot in self._lots(self._read(sentences, Where()), Where(), [0] * len(sentences)):
            values, ranks, best = self._predict(lot, distinct.tolist())
            items, columns = np.divmod(lot.places, 2)
            found = values[:, items, columns], ranks[:, items, columns], best[:, items]
            parts.append(
                Lens(lot.sentences, lot.targets[items, columns], *(a[order] for a in found))
            )
        return Lens(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))

    def states(
        self, sentences: Sequence[Sentence], layers: Sequence[int], where: Where
    ) -> dict[int, Float[np.ndarray, "sentence width"]]:
        """The h that an edit at a `word` or a `prediction` sees. At the top it is not normed."""
        self._encoder.check_layers(layers)
        texts: dict[_Text, int] = {}
        items: dict[tuple[int, int, int], int] = {}
        rows = np.full(len(sentences), -1)
        for reading in self._read(sentences, where):
            text = _Text(tuple(reading.ids), reading.language, reading.edited)
            if where.kind == "prediction":
                text, _ = next(self._copies(reading._replace(scored=reading.edited), where))
            elif sentences[reading.number].span and not self._encoder.causal:
                text, _ = next(self._copies(reading, where))  # the scored word is hidden
            number = texts.setdefault(text._replace(edited=range(0)), len(texts))
            item = number, text.edited.start, text.edited.stop
            rows[reading.number] = items.setdefault(item, len(items))
        reads = [Readout(layer, "mean", STREAM) for layer in layers]
        # The extra row is for the sentences that cannot be scored.
        shape = (len(items) + 1, self._encoder.width(reads[0]))
        found = {read: np.full(shape, np.nan, np.float32) for read in reads}
        passes = self._encoder.forward(self._tokenised(list(texts), list(items)), reads)
        for _, indices, vectors in _on_host(passes):
            for read, array in found.items():
                array[indices] = vectors[read]
        return {layer: found[read][rows] for layer, read in zip(layers, reads, strict=True)}

    def _read(self, sentences: Sequence[Sentence], where: Where) -> Iterator[_Reading]:
        encoder, facts, count = self._encoder, self._facts, len(sentences)
        if encoder.chat or any(own.text2 is not None or own.messages for own in sentences):
            raise JaxprobeError("Only single sentences are scored, without the chat template.")
        spans = where.spans or [sentence.span for sentence in sentences]
        needs_spans = where.kind == "prediction" and encoder.causal
        if (needs_spans and not all(spans)) or (
            self.scoring == "masked_word" and not all(sentence.span for sentence in sentences)
        ):
            raise JaxprobeError("Say which word of each sentence is predicted, by its span.")
        whole = [sentence._replace(span=None) for sentence in sentences]
        edited = [own._replace(span=span) for own, span in zip(sentences, spans, strict=True)]
        if where.kind in ("words", "tokens"):
            edited = whole
        tokens, screening = encoder.tokenizer.tokenise([*whole, *sentences, *edited], keep=False)
        is_usable = ~(screening.empty | screening.truncated).reshape(3, count).any(0)
        usable, sequences = np.flatnonzero(is_usable).tolist(), tokens.sequences()
        stretches = list(map(range, tokens.first.tolist(), tokens.stop.tolist()))
        words: Iterator[int] = iter(())
        if self.scoring == "pll_word_l2r":
            words = iter(encoder.tokenizer.word_ids([whole[number] for number in usable]).tolist())
        is_marker = functools.cache(lambda piece: self.spell([piece])[0] in ("", " ", "▁"))

        for number in usable:
            ids = sequences[tokens.texts[number]].tolist()
            own_words = list(itertools.islice(words, len(ids)))
            own = range(facts.leading + encoder.tokenizer.prompt_tokens, len(ids) - facts.trailing)
            scored = stretches[count + number] if sentences[number].span else own
            region = stretches[2 * count + number] if edited[number].span else own
            # A word is predicted together with the space before it, even if that is a piece apart.
            if scored.start > own.start and is_marker(ids[scored.start - 1]):
                scored = range(scored.start - 1, scored.stop)
            if (
                where.kind == "prediction"
                and region.start > own.start
                and is_marker(ids[region.start - 1])
            ):
                region = range(region.start - 1, region.stop)
            if encoder.causal:
                del ids[own.stop :]
                if not facts.leading and ids[0] != self._special:
                    ids.insert(0, self._special)
                    scored, region = (range(r.start + 1, r.stop + 1) for r in (scored, region))
                scored = range(max(scored.start, 1), scored.stop)
            if where.kind == "tokens" or (where.kind == "word" and not edited[number].span):
                region = range(len(ids))
            is_one_piece = len(scored) == 1 and ids[scored.start] != facts.unknown_id
            fits = len(ids) <= encoder.max_tokens and (
                is_one_piece or self.scoring != "masked_word"
            )
            if scored and fits:
                yield _Reading(number, sentences[number].language, ids, scored, region, own_words)

    def _copies(self, reading: _Reading, where: Where) -> Iterator[tuple[_Text, range]]:
        """The texts to run for a sentence, each with the tokens that it predicts."""
        _, language, ids, scored, edited, words = reading
        if self._encoder.causal:
            if where.kind == "prediction":
                edited = range(max(edited.start - 1, 0), edited.start)
            # Later tokens change nothing, unless they are pieces of the edited word.
            stop = max(scored.stop - 1, edited.stop if where.kind == "word" else 0)
            edited = range(edited.start, min(edited.stop, stop))
            yield _Text(tuple(ids[:stop]), language, edited), scored
            return
        for place in scored:
            stop = place + 1
            while words and stop < len(ids) and words[stop] == words[place]:
                stop += 1
            assert self._special is not None
            masked = (*ids[:place], *[self._special] * (stop - place), *ids[stop:])
            mask = range(place, place + 1)
            at_mask = mask if place in edited else range(0)
            yield _Text(masked, language, at_mask if where.kind == "prediction" else edited), mask

    def _lots(self, readings: Iterator[_Reading], where: Where, twins: list[int]) -> Iterator[_Lot]:
        lag = int(self._encoder.causal)
        while True:
            texts: dict[_Text, int] = {}
            contexts: dict[object, int] = {}
            half_full: dict[int, int] = {}
            places: dict[tuple[int, int], int] = {}
            items, targets, scored, size = [], list[Any](), [], 0
            for reading in readings:
                for copy, predicted in self._copies(reading, where):
                    text = copy._replace(twin=twins[reading.number])
                    size += len(text.ids)
                    seen = self._contexts(text, predicted, where, contexts)
                    for place, context in zip(predicted, seen, strict=True):
                        if (key := (context, reading.ids[place])) not in places:
                            if (target := half_full.pop(context, None)) is None:
                                target, half_full[context] = len(targets), len(targets) + 1
                                number = texts.setdefault(text, len(texts))
                                items.append((number, place - lag, place - lag + 1))
                                targets += [0, 0]
                            places[key], targets[target] = target, reading.ids[place]
                        scored.append((reading.number, places[key]))
                if size >= _TOKENS_PER_LOT:
                    break
            if not texts:
                return
            pairs = np.array(targets, np.int32).reshape(-1, 2)
            yield _Lot(list(texts), self._tokenised(list(texts), items), pairs, *np.array(scored).T)

    def _contexts(
        self, text: _Text, predicted: range, where: Where, known: dict[object, int]
    ) -> list[int]:
        """A number for all that each prediction sees, so that the head runs once for equal ones."""
        if not self._encoder.causal:
            return [known.setdefault((text, predicted), len(known))]
        edited = text.edited if where.kind in ("word", "prediction") else range(0)
        start = text._replace(ids=text.ids[: edited.stop], edited=edited)
        numbers = [known.setdefault(start, len(known))]
        for piece in text.ids:
            numbers.append(known.setdefault((numbers[-1], piece), len(known)))
        return numbers[predicted.start : predicted.stop]

    def _tokenised(self, texts: list[_Text], items: list[tuple[int, int, int]]) -> Tokenised:
        ids = np.fromiter(itertools.chain.from_iterable(text.ids for text in texts), np.int32)
        lengths = np.array([len(text.ids) for text in texts], np.int64)
        languages = [text.language for text in texts] if self._encoder.uses_language else []
        return Tokenised(ids, lengths, languages, *np.array(items, np.int64).reshape(-1, 3).T)

    def _twins(self, variants: Sequence[Variant], count: int) -> list[int]:
        """For each sentence, the first that has the same offsets in every edit."""
        edits = [edit for variant in variants for edit in variant]
        if edits:
            self._encoder.check_layers([edit.layer for edit in edits])
        own = [e.offsets for e in edits if isinstance(e, Edit) and np.ndim(e.offsets) == 2]
        offsets = [np.broadcast_to(array, (count, np.shape(array)[1])) for array in own]
        table = np.hstack([np.zeros((count, 1)), *offsets])
        _, firsts, kinds = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return firsts[kinds.ravel()].tolist()

    def _reached(
        self, variants: Sequence[Variant], items: Tokenised, first: np.ndarray, stop: np.ndarray
    ) -> Bool[np.ndarray, "variant item"]:
        """False where a variant's prediction must equal that of an unedited one among them."""
        reached = np.ones((len(variants), len(items.texts)), bool)
        if all(variants):
            return reached
        first, stop = first[items.texts], stop[items.texts]
        for row, variant in zip(reached, variants, strict=True):
            is_on_top = all(edit.layer == self._encoder.depth for edit in variant)
            if variant and is_on_top:
                row &= (first <= items.first) & (items.first < stop)
            elif variant:
                row &= (first < stop) & ((first <= items.first) | (not self._encoder.causal))
        return reached

    def _predict(
        self,
        lot: _Lot,
        layers: list[int],
        edits: Edits | None = None,
        wanted: Bool[np.ndarray, "variant item"] | None = None,
    ) -> Predictions:
        """For every item, with a first axis of the variants, or without edits of the layers."""
        shape = (len(edits.variants) if edits else len(layers), *lot.targets.shape)
        found = Predictions(
            np.zeros(shape, np.float32), np.zeros(shape, np.int32), np.zeros(shape[:2], np.int32)
        )
        reads = [Readout(layer, "first", STREAM) for layer in layers]
        head = self._encoder.head()
        waiting: list[tuple[np.ndarray, ...]] = []

        def apply_head() -> None:
            rows, items, states = map(np.concatenate, zip(*waiting, strict=True))
            for array, part in zip(found, head(states, lot.targets[items]), strict=True):
                array[rows, items] = part
            waiting.clear()

        size = 0
        for variant, items, vectors in _on_host(self._encoder.forward(lot.items, reads, edits)):
            kept = slice(None) if wanted is None else wanted[variant, items]
            for row, read in enumerate(reads, variant):
                if size > _WAITING_BYTES:
                    apply_head()
                    size = 0
                waiting.append((np.full_like(items[kept], row), items[kept], vectors[read][kept]))
                size += waiting[-1][-1].nbytes
        apply_head()
        if np.isnan(found.log_probabilities).any():
            raise JaxprobeError(
                "The model gives NaN scores. Does an edit make its states too large?"
            )
        return found


def firing_counts(
    encoder: Encoder, sentences: Sequence[Sentence], layers: Sequence[int]
) -> tuple[dict[int, Int[np.ndarray, "neuron"]], int]:
    """On how many of the sentences' own tokens each neuron fires, and how many tokens there are."""
    encoder.check_site(FIRING)
    assert isinstance(encoder, PretrainedEncoder)
    tokenizer, reads = encoder.tokenizer, [Readout(layer, "mean", FIRING) for layer in layers]
    tokens, screening = tokenizer.tokenise([s._replace(span=None) for s in sentences], keep=False)
    first = tokens.first + tokenizer.facts.leading + tokenizer.prompt_tokens
    stop = tokens.stop - tokenizer.facts.trailing
    kept = ~screening.empty & (stop > first)
    tokens = tokens._replace(texts=tokens.texts[kept], first=first[kept], stop=stop[kept])
    sizes = tokens.stop - tokens.first
    counts = [np.zeros(encoder.width(read), np.int64) for read in reads]
    for _, items, shares in _on_host(
        encoder.forward(tokens, reads, needed=np.ones(len(sizes), bool))
    ):
        for total, read in zip(counts, reads, strict=True):
            total += np.rint(shares[read] * sizes[items, None]).sum(0).astype(np.int64)
    return dict(zip(layers, counts, strict=True)), int(sizes.sum())


def _on_host(
    passes: Iterable[tuple[int, EncodedBatch]],
) -> Iterator[tuple[int, Int[np.ndarray, "item"], dict[Readout, np.ndarray]]]:
    """The next batch starts before the host waits for this one, so the devices never idle."""
    ended: Iterable[Any] = itertools.chain(passes, [None])
    for (variant, batch), _ in itertools.pairwise(ended):
        yield variant, batch.indices, batch.on_host()
