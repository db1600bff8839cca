"""`add_analysis` and `add_task_source`."""

from collections.abc import Callable

import pandas as pd

from jaxprobe.analyses import registry
from jaxprobe.analyses.general import users
from jaxprobe.errors import JaxprobeError
from jaxprobe.tasks.sources.labelled import TABLES


def add_analysis(name: str, function: users.Measure) -> None:
    """Adds an analysis of your own, which `analyses=[name]` then runs.

    It is called for each encoder, task, layer and pooling. Its numbers become rows of results.csv,
    and the report draws each of them by layer. Where a task has several folds, they are averaged.

    Args:
        name: For the `analysis` column. A second call with the same name replaces the first.
        function: Takes `train`, `validation` and `test`, each a pair of (rows, width) vectors and
            a label per row, as `jaxprobe.probe` does. Returns a dict from metric to number.

    Example:
        >>> def length(train, validation, test):
        ...     vectors, labels = test
        ...     return {"mean_length": np.linalg.norm(vectors, axis=1).mean()}
        >>> jaxprobe.add_analysis("length", length)
        >>> results = jaxprobe.run(out="runs/length", analyses=["length"])
    """
    if name in registry.ANALYSES:
        raise JaxprobeError(f"jaxprobe has an analysis called {name}. Choose another name.")
    users.MEASURES.add(name, function)


def add_task_source(name: str, function: Callable[[], pd.DataFrame]) -> None:
    """Adds a source of tasks, which `task_data="python:NAME"` then reads.

    Args:
        name: The task's name, unless the table has a `task` column.
        function: Takes nothing, and returns a table with the columns of any task table: `text`
            and `label`, and perhaps `task`, `language`, `split`, `group`, and a word's place.

    Example:
        >>> jaxprobe.add_task_source("reviews", lambda: pd.read_parquet("reviews.parquet"))
        >>> results = jaxprobe.run(out="runs/reviews", task_data="python:reviews")
    """
    TABLES.add(name, function)
