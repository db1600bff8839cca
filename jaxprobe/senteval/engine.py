"""SentEval's entry point, for its probing tasks. docs/python.md has an example."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxprobe.data.task_files.examples import SPLITS, FoundTask
from jaxprobe.errors import JaxprobeError
from jaxprobe.senteval.classifier import (
    Options,
    best_result,
    predict_with_scikit_learn,
    predict_with_trainer,
    with_defaults,
)
from jaxprobe.senteval.tasks import (
    PROBING_FILES,
    Tokens,
    check_name,
    embed_task,
    find_task,
    read_task,
)
from jaxprobe.system.progress import say

__all__ = ["SE"]

Callback = Callable[[Any, list[Tokens]], Any]


class SE:
    """Scores a sentence encoder on the probing tasks.

    `prepare(params, samples)` sees all of a task's sentences first. `batcher(params, batch)` then
    returns an array of shape (sentences, width) for each batch. A sentence is a list of tokens.
    """

    def __init__(
        self, params: Mapping[str, Any], batcher: Callback, prepare: Callback | None = None
    ) -> None:
        self.params = with_defaults(params)
        if not callable(batcher) or not (prepare is None or callable(prepare)):
            raise JaxprobeError("batcher and prepare must be functions.")
        self.batcher = batcher
        self.prepare = prepare or (lambda params, samples: None)
        self.list_tasks = list(PROBING_FILES)
        self.results: dict[str, Any] = {}

    def eval(self, name: str | Iterable[str]) -> dict[str, Any]:
        """`devacc`, `acc`, `ndev` and `ntest` for one name; a dict of such results for a list."""
        names = [name] if isinstance(name, str) or not isinstance(name, Iterable) else list(name)
        # A mistake in the last name should not wait for the first task to finish.
        for task in names:
            check_name(task)
        options = Options.of(self.params)
        if ignored := options.classifier.model_extra:
            say(f"As in SentEval, these classifier keys have no effect: {', '.join(ignored)}.")
        sources = {task: find_task(options.task_path, task) for task in names}
        results = {task: self._evaluate(task, source) for task, source in sources.items()}
        self.results = results[name] if isinstance(name, str) else results
        return self.results

    def _evaluate(self, name: str, source: FoundTask) -> dict[str, float]:
        task = read_task(source)
        self.params.current_task = name
        self.prepare(self.params, [tokens for split in SPLITS for tokens, _ in task.splits[split]])
        options = Options.of(self.params)  # prepare may have changed them
        embedded = embed_task(
            task,
            lambda batch: self.batcher(self.params, batch),
            options.batch_size,
            np.float32 if options.usepytorch else np.float64,
        )
        if not options.usepytorch:
            return best_result(embedded, predict_with_scikit_learn(embedded, options.seed))
        classifier = options.classifier
        if name == "WordContent":
            classifier = classifier.model_copy(update={"nhid": 0})
        return best_result(embedded, predict_with_trainer(embedded, classifier, options.seed))
