"""WC: which of a list of mid-frequency words a sentence holds."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from jaxprobe.building.matching import (
    SHARES,
    BuiltTask,
    Request,
    Unsupported,
    deal,
)
from jaxprobe.building.store import SentenceStore, fold
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES

_WORDS = 1000
_FEWEST_WORDS = 50
_RANKS_PASSED_OVER = 2000
_SHORTEST_WORD = 4
# Some words are found only in long sentences or beside another target, so more are tried.
_TRIED_PER_WORD = 1.25
_SCALES = [2 ** (-step / 2) for step in range(15)] + [0]
_WHOLE = sum(SHARES.values())


@dataclasses.dataclass
class _Plan:
    first_rank: int
    classes: int
    words: list[str]
    sentences: Counter[str] = dataclasses.field(default_factory=Counter)

    def test_sets(self, request: Request) -> int:
        counts = sorted(self.sentences.values(), reverse=True)
        if len(counts) < self.classes:
            return 0
        return min(counts[self.classes - 1] // _WHOLE, request.test_size // self.classes)


def word_content(store: SentenceStore, request: Request) -> BuiltTask:
    if request.test_size < _FEWEST_WORDS:
        raise Unsupported(f"it needs --sentences={_FEWEST_WORDS * SHARES['train']} or more.")
    plan = _choose_plan(store, request)
    per_word = plan.test_sets(request) * _WHOLE
    labels = [word for word in plan.words if plan.sentences[word] >= per_word][: plan.classes]
    found: dict[str, list[str]] = {word: [] for word in labels}
    missing = per_word * len(labels)
    for _, word, text in _sentences_with_one_target(store, [plan]):
        if word in found and len(found[word]) < per_word:
            found[word].append(text)
            if not (missing := missing - 1):
                break
    sets = list(zip(*found.values(), strict=True))
    return BuiltTask(tuple(labels), deal(sets), {"first_rank": plan.first_rank})


def _choose_plan(store: SentenceStore, request: Request) -> _Plan:
    """The plan nearest to the paper's that gives enough test sentences, or else the largest."""
    ranked = sorted(store.frequency, key=lambda form: (-store.frequency[form], form))
    plans = [_plan(ranked, scale) for scale in _SCALES]
    for plan, word, _ in _sentences_with_one_target(store, plans):
        plan.sentences[word] += 1
    best = max(
        plans, key=lambda plan: min(plan.test_sets(request) * plan.classes, ENOUGH_TEST_SENTENCES)
    )
    if not best.test_sets(request):
        raise Unsupported(
            f"too few examples. It needs {_FEWEST_WORDS} lower-case words of {_SHORTEST_WORD} or "
            f"more characters, each the only such word in {_WHOLE} sentences."
        )
    return best


def _plan(ranked: Sequence[str], scale: float) -> _Plan:
    passed_over = round(_RANKS_PASSED_OVER * scale)
    classes = max(_FEWEST_WORDS, round(_WORDS * scale))
    words: dict[str, str] = {}
    for form in ranked[passed_over:]:
        if len(words) >= classes * _TRIED_PER_WORD:
            break
        is_word = form[0].isalpha() and " " not in form
        if is_word and len(form) >= _SHORTEST_WORD and form == form.lower():
            words.setdefault(fold(form), form)
    return _Plan(passed_over + 1, classes, list(words.values()))


def _sentences_with_one_target(
    store: SentenceStore, plans: Sequence[_Plan]
) -> Iterator[tuple[_Plan, str, str]]:
    """A second target rules a sentence out in any casing, as an uncased encoder would see it."""
    targets: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for index, plan in enumerate(plans):
        for word in plan.words:
            targets[fold(word)].append((index, word))
    for tree in store.shuffled():
        written = tree.written
        only: dict[int, str | None] = {}
        for token in fold(tree.text).split():
            for index, word in targets.get(token, ()):
                only[index] = None if index in only else word
        for index, target in only.items():
            if target is not None and target in tree.forms and target in written:
                yield plans[index], target, written
