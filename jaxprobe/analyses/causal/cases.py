"""The rows that an intervention is fitted and tested on, from minimal pairs or labelled words.

A table of cases has these columns:

    label, group, split, language
    word      the sentence, with the span of the word to edit
    scored    the sentences to score: a pair's two, or a word's one
    spans     the word to edit in each of those
    link      rows that share one are not independent: a word, or what precedes a prediction
    unit      the same number for rows that a chain of groups, sentences and links joins
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Study
from jaxprobe.analyses.causal.preference import sentences_of
from jaxprobe.data.corpora.corpus import components, hashes
from jaxprobe.data.sameness import same_sentence, same_text
from jaxprobe.data.sentence import Sentence
from jaxprobe.data.task_files.examples import Example
from jaxprobe.encoders.scoring import Scorer, Where
from jaxprobe.errors import JaxprobeError
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.minimal_pairs import PairTask
from jaxprobe.tasks.sources.splitting import cross_validation_folds

_COLUMNS = ["label", "group", "split", "word", "scored", "spans", "link"]


class Cases(NamedTuple):
    """Of one task, in all its languages."""

    rows: pd.DataFrame
    # As in a `Where`: `word`, `prediction`, or all `words`.
    kind: Any

    def to_score(self, rows: pd.DataFrame) -> tuple[list[Sentence], Where]:
        sentences = [sentence for own in rows.scored for sentence in own]
        return sentences, Where(self.kind, [span for own in rows.spans for span in own])

    def to_read(self, rows: pd.DataFrame) -> tuple[list[Sentence], Where]:
        """The state of a word is the one that it has while the first sentence is scored."""
        kind: Any = "word" if self.kind == "words" else self.kind
        return [own[0] for own in rows.scored], Where(kind, [word.span for word in rows.word])


def cases_of(study: Study[Any], scorer: Scorer, tasks: Sequence[LabelledTask]) -> Cases:
    """Those that can be scored. The others are counted in a notice."""
    assert study.model
    first, is_causal = tasks[0], study.model.causal
    if isinstance(first, PairTask):
        paired = [task for task in tasks if isinstance(task, PairTask)]
        kind = "word" if any(task.pairs[0].span for task in paired) else "prediction"
        parts = [_pair_rows(task, is_causal, kind) for task in paired]
    else:
        if scorer.scoring == "masked_word":
            raise JaxprobeError("The scoring masked_word is for pairs. Choose pll or pll_word_l2r.")
        # A table may label two words of a sentence by chance, but a treebank labels most.
        has_all = len(first.items) >= 1.5 * len(set(first.contents))
        kind = "words" if has_all else "word"
        parts = [_word_rows(task, is_causal, kind) for task in tasks]
    frames = [
        pd.DataFrame(part, columns=_COLUMNS, dtype=object).assign(language=task.language)
        for part, task in zip(parts, tasks, strict=True)
    ]
    rows = pd.concat(frames, ignore_index=True)
    if not len(rows := rows[rows.label != ""]):
        raise JaxprobeError(
            f"intervene needs a label for the pairs of {first.name}, such as the subject's number. "
            "Add a column called label, or name one with --set columns.label=HEADING."
        )
    rows = _with_units(rows, study.config.sample_seed)
    usable = rows[rows.scored.map(bool)]
    if len(usable):
        cases = Cases(usable, kind)
        fits = scorer.can_score(*cases.to_score(usable)).reshape(len(usable), -1).all(1)
        usable = usable[fits & scorer.can_score(*cases.to_read(usable))]
    if len(usable) < len(rows):
        message = (
            f"intervene leaves out {len(rows) - len(usable):,} of the {len(rows):,} rows of "
            f"{first.name} for {study.encoder}. The word to edit must be in both sentences of a "
            "pair, and in a causal model come before what is scored; no text may be too long; and "
            "masked_word needs forms of one piece."
        )
        if not len(usable):
            raise JaxprobeError(f"{message} To edit where the prediction is made, name no word.")
        study.note(message)
    return Cases(usable, kind)


def _pair_rows(task: PairTask, is_causal: bool, kind: str) -> list[tuple[Any, ...]]:
    """A masked model scores only the words that differ, or it would hide the edited word too."""
    rows, sentences = [], sentences_of(task, only_what_differs=True)
    for pair, good, bad in zip(task.pairs, sentences[::2], sentences[1::2], strict=True):
        assert good.span and bad.span
        (start, end), spans, word = good.span, (good.span, bad.span), good
        link, is_fit = pair.good[:start] or pair.good[end:], pair.good != pair.bad
        if kind == "word":
            word = good._replace(span=pair.span)
            (first, last), link = pair.span or good.span, word.word
            shift = len(pair.bad) - len(pair.good) if first >= end else 0
            spans = (first, last), (first + shift, last + shift)
            is_fit &= last <= start or (first >= end and not is_causal)
        scored = tuple(own._replace(span=None) if is_causal else own for own in (good, bad))
        rows.append(
            (pair.label, pair.group, pair.split, word, scored if is_fit else (), spans, link)
        )
    return rows


def _word_rows(task: LabelledTask, is_causal: bool, kind: str) -> list[tuple[Any, ...]]:
    """A causal model scores only what follows the word, whose edit knows all its pieces."""
    rows, fold = [], task.folds[0]
    for name, split in zip(("train", "train", "test"), fold[:3], strict=True):
        for row, label in zip(split.rows, task.classes[split.labels].tolist(), strict=True):
            word = task.items.sentences[row]
            assert word.span
            rest = (word.span[1], len(word.text)) if is_causal and kind == "word" else None
            scored = (word._replace(span=rest),)
            link, given = (
                word.word if kind == "word" else "",
                name if len(task.folds) == 1 else None,
            )
            rows.append((label, task.groups[row], given, word, scored, (word.span,), link))
    return rows


def _with_units(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Where no splits are given, half of the units are for training."""
    rows = rows.assign(content=[same_sentence(word.text) for word in rows.word])
    own = hashes(rows.content)
    links = [
        np.where(rows[column] == "", own, hashes((column, same_text(key)) for key in rows[column]))
        for column in ("group", "link")
    ]
    rows = rows.assign(unit=components(np.r_[own, own], np.concatenate(links), own))
    splits = rows.split.where(rows.split != "validation", "train")
    if len(unsplit := rows[splits.isna()]):
        names = unsplit.groupby("unit").content.transform("min")
        if names.nunique() < 2:
            raise JaxprobeError(
                "intervene cannot hold any rows out, since shared words, sentences and groups join "
                "them all. Add rows with other words, or a split column."
            )
        examples = [
            Example(str(number), f"{language} {label}", group=name)
            for (number, language, label), name in zip(
                unsplit[["language", "label"]].itertuples(), names, strict=True
            )
        ]
        for split, half in zip(
            ("train", "test"), cross_validation_folds(examples, 2, seed), strict=True
        ):
            splits.loc[[int(example.text) for example in half]] = split
    return rows.assign(split=splits)


def apart_from(tests: pd.DataFrame, training: pd.DataFrame) -> pd.DataFrame:
    has_group = tests.group.isin(training.group) & (tests.group != "")
    return tests[~(has_group | tests.content.isin(training.content))]


def partners_of(rows: pd.DataFrame) -> pd.Series:
    """For each row, one of its group with another label, or -1. Several are taken in turn."""
    partners = pd.Series(-1, rows.index)
    for _, group in rows[rows.group != ""].groupby("group").label:
        for label in group.unique():
            own, others = group.index[group == label], group.index[group != label]
            if len(others):
                partners.loc[own] = np.resize(others, len(own))
    return partners
