"""`intervene`: edit what a direction reads at one layer, and see what the model then predicts.

The first round fits directions on each language's training rows. The second edits test rows, with
all the layers, edits and random controls in one sweep, so that they share the blocks below them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, PositiveInt

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.causal import effects
from jaxprobe.analyses.causal.cases import Cases, apart_from, cases_of, partners_of
from jaxprobe.analyses.causal.directions import Directions, Kind
from jaxprobe.analyses.causal.scoring import ScoringKeys, in_lots, scorer_of
from jaxprobe.analyses.general import transfer
from jaxprobe.config.settings import Config
from jaxprobe.data.languages import select_languages
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.edits import Variant
from jaxprobe.encoders.scoring import Scorer
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results.tables import Row
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.minimal_pairs import PairTask

_ROWS_PER_FIT = 2048
_TESTS_PER_JOB = 256
# Layers are fitted together, as far as their covariances fit in this.
_FITTING_BYTES = 2**29
_Several = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)


class Keys(ScoringKeys, frozen=True):
    intervention: Annotated[tuple[Kind, ...], Field(min_length=1), _Several] = ("mirror",)
    steer_by: Annotated[tuple[float, ...], Field(min_length=1), _Several] = (-1, 1)
    random_edits: PositiveInt = 5

    fixed_keys = ("scoring", "random_edits")

    @property
    def edits(self) -> dict[str, tuple[Kind, float]]:
        """By their names in the results."""
        return {
            f"steer {times:g}" if kind == "steer" else kind: (kind, times)
            for kind in self.intervention
            for times in (self.steer_by if kind == "steer" else [0])
        }


def plan(study: Study[LabelledTask]) -> Iterator[Trial[LabelledTask]]:
    layers = sorted({readout.layer for readout in study.readouts if readout.layer != "mean"})
    if not layers or any(readout.site != "residual" for readout in study.readouts):
        study.note("intervene edits only the residual stream, and only at numbered layers.")
    by_name: dict[tuple[str, str], list[LabelledTask]] = {}
    for task in study.tasks if layers else ():
        if isinstance(task, PairTask) or (task.suite == "word" and not task.partners):
            by_name.setdefault((task.name, task.domain), []).append(task)
        else:
            study.note(f"intervene skips {task.name}: it takes minimal pairs, or single words.")
    for tasks in by_name.values():
        scorer = scorer_of(study)
        yield _Sweep(study, scorer, tasks, cases_of(study, scorer, tasks), layers).fitting()


@dataclasses.dataclass(frozen=True)
class _Sweep:
    """One task in all its languages."""

    study: Study[Any]
    scorer: Scorer
    tasks: Sequence[LabelledTask]
    cases: Cases
    layers: list[int]

    @functools.cached_property
    def keys(self) -> Keys:
        return Keys.of(self.study.config)

    @functools.cached_property
    def fitted_on(self) -> dict[str, pd.DataFrame]:
        """A language that has no training rows gives only its mean, for which no label counts."""
        return {
            str(language): own[own.split == "train"]
            if "train" in set(own.split)
            else own.assign(label="")
            for language, own in self.cases.rows.groupby("language", sort=False)
        }

    @functools.cached_property
    def tests(self) -> dict[tuple[str, str], pd.DataFrame]:
        """For each training language and test language, with each row's `partner` for a swap."""
        name, rows, found = self.tasks[0].name, self.cases.rows, {}
        trained = [code for code, own in self.fitted_on.items() if own.label.nunique() > 1]
        known = [task.language for task in self.study.experiment.tasks]
        wanted = select_languages(
            transfer.Keys.of(self.study.config).train_languages or known, known
        )
        for target, own in rows[rows.split == "test"].groupby("language", sort=False):
            own = own.assign(partner=partners_of(own) if "swap" in self.keys.edits else -1)
            if "swap" in self.keys.edits and (self.cases.kind == "words" or own.partner.max() < 0):
                raise JaxprobeError(
                    "A swap needs one word in each row, and a row of the same group with another "
                    f"label. {name} has none in {target}. Add a group column, or use mirror."
                )
            for source in (code for code in trained if code in wanted):
                if "steer" in self.keys.intervention and self.fitted_on[source].label.nunique() > 2:
                    raise JaxprobeError(f"steer needs two classes, and {name} has more.")
                if len(kept := apart_from(own, self.fitted_on[source])) < len(own):
                    self.study.note(
                        f"intervene leaves out test rows of {name} that share a group or sentence "
                        f"with training rows in {source}. Each row's n says how many are left."
                    )
                if self.cases.kind == "word" and kept.link.isin(self.fitted_on[source].link).any():
                    self.study.note(
                        f"In the given splits of {name}, some test rows edit a word that training "
                        "has too. An effect may then be that of the word, and not of its label."
                    )
                if len(kept):
                    found[source, str(target)] = kept
        if not found:
            raise JaxprobeError(
                f"intervene needs training rows of {name} with two labels, and other rows to test "
                f"on, that {self.study.encoder} can score. Add rows, or correct the splits."
            )
        return found

    def _identity(self, rows: pd.DataFrame) -> list[object]:
        ids = [
            [own.id for own in (word, *scored)]
            for word, scored in zip(rows.word, rows.scored, strict=True)
        ]
        return ["intervene", self.scorer.fingerprint, self.cases.kind, ids, list(rows.label)]

    def fitting(self) -> Trial[Any]:
        assert self.study.model
        width = self.study.model.width(Readout(0, "mean"))
        per_layer = 8 * width * (width + _ROWS_PER_FIT)
        lots = in_lots(len(self.layers), max(_FITTING_BYTES // per_layer, 1))
        places = list(itertools.product(dict.fromkeys(itertools.chain(*self.tests)), lots))
        jobs = [
            Calculation(
                functools.partial(self._fit, self.fitted_on[language], self.layers[lot]),
                [*self._identity(self.fitted_on[language]), self.layers[lot]],
                memory=per_layer * (len(self.layers[lot]) + 3),
                runs_model=True,
            )
            for language, lot in places
        ]
        key = Row.of(self.tasks[0], "intervene", self.study.encoder)
        return Trial(key, self.tasks[0], jobs, functools.partial(self._editing, places))

    def _states(self, rows: pd.DataFrame, layers: Sequence[int]) -> dict[int, np.ndarray]:
        sentences, where = self.cases.to_read(rows)
        return self.scorer.states(sentences, layers, where)

    def _fit(self, rows: pd.DataFrame, layers: Sequence[int]) -> Arrays:
        members = (rows.label.to_numpy() == np.unique(rows.label)[:, None]).astype(float)
        sums: dict[int, Any] = dict.fromkeys(layers, 0)
        scatters = sums.copy()
        for lot in in_lots(len(rows), _ROWS_PER_FIT):
            for layer, found in self._states(rows.iloc[lot], layers).items():
                states = found.astype(float)
                sums[layer] += members[:, lot] @ states
                scatters[layer] += states.T @ states
        fits = {
            layer: Directions.fit(members.sum(1), sums[layer], scatters[layer]) for layer in layers
        }
        return {str(layer): np.vstack(fit) for layer, fit in fits.items()}

    def _editing(
        self, places: Sequence[tuple[str, slice]], trial: Trial[Any], outcomes: Sequence[Arrays]
    ) -> Findings:
        fits = {
            (language, int(layer)): Directions(array[0], *np.split(array[1:], 2))
            for (language, _), outcome in zip(places, outcomes, strict=True)
            for layer, array in outcome.items()
        }
        for (source, target), rows in self.tests.items():
            # A language's states lie about a mean of their own.
            own = {n: fits[source, n]._replace(mean=fits[target, n].mean) for n in self.layers}
            classes = np.unique(self.fitted_on[source].label)
            # The words of a sentence that is edited whole share one score.
            numbers = (
                pd.factorize(rows.scored)[0] if self.cases.kind == "words" else np.arange(len(rows))
            )
            rows, jobs = rows.assign(test=numbers).sort_values("test", kind="stable"), []
            settings = [self.keys.edits, self.keys.random_edits, self.study.config.sample_seed]
            fitted = [self._identity(self.fitted_on[code]) for code in (source, target)]
            for lot in in_lots(numbers.max() + 1, _TESTS_PER_JOB):
                part = rows[rows.test.between(lot.start, lot.stop - 1)]
                partners = self.cases.rows.loc[part.partner.where(part.partner >= 0, part.index)]
                identity = [*map(self._identity, (part, partners)), fitted, self.layers, settings]
                compute = functools.partial(self._edit, own, classes, part, partners)
                jobs.append(Calculation(compute, identity, runs_model=True))
            names = [name if source == target else f"{name} {source}" for name in self.keys.edits]
            score = functools.partial(effects.score, rows, self.layers, names)
            yield Trial(trial.key.about(target), trial.task, jobs, score)

    def _edit(
        self,
        fits: Mapping[int, Directions],
        classes: np.ndarray,
        rows: pd.DataFrame,
        partners: pd.DataFrame,
    ) -> Arrays:
        """A margin or a loss for each test, and whether each row's label is read."""
        is_swapped = "swap" in self.keys.edits
        states = self._states(pd.concat([rows, partners]) if is_swapped else rows, self.layers)
        read = [classes[fits[n].read(states[n][: len(rows)])] == rows.label for n in self.layers]
        tests = rows.drop_duplicates("test")
        sentences, where = self.cases.to_score(tests)
        sides, variants = len(sentences) // len(tests), list[Variant]([()])
        for layer, (kind, times) in itertools.product(self.layers, self.keys.edits.values()):
            edit = fits[layer].edit(layer, kind, times, states[layer][len(rows) :])
            if kind == "swap":  # a pair's sentences share a pass only if their offsets are equal
                edit = edit._replace(offsets=np.repeat(edit.offsets, sides, 0))
            seeds = (
                [self.study.config.sample_seed, layer, n] for n in range(self.keys.random_edits)
            )
            variants += [[edit], *([edit.at_random(seed)] for seed in seeds)]
        scores = self.scorer.score(sentences, variants, where)
        if sides == 2:
            values = scores[:, ::2] - scores[:, 1::2]
        else:
            values = -scores / self.scorer.counts(sentences, where)
        after = values[1:].reshape(len(self.layers), len(self.keys.edits), -1, len(tests))
        if is_swapped:
            after[:, list(self.keys.edits).index("swap"), :, tests.partner.to_numpy() < 0] = np.nan
        return {"read": np.array(read), "before": values[0], "after": after}


def _method(config: Config) -> str:
    keys = Keys.of(config)
    return (
        "At each layer we took the differences of the class means on training rows, edited the "
        "residual stream of test rows along them, and ran the remaining blocks. Each edit had "
        f"{keys.random_edits} controls, which moved each state as far in a random direction."
    )


ANALYSIS = Analysis(
    plan=plan,
    show=effects.show,
    method=_method,
    takes=LabelledTask,
    objectives=("classes",),
    settings=Keys,
)
