import numpy as np
import pytest

from jaxprobe.analyses.held_out.tasks.atlas import Atlas, Language
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, Level
from jaxprobe.analyses.held_out.tasks.sentences import draw_halves
from jaxprobe.analyses.held_out.tasks.settings import HeldOutSettings
from jaxprobe.analyses.held_out.tasks.task import held_out_task
from jaxprobe.data.corpora.corpus import CorpusBuilder
from jaxprobe.tasks.items import Items

FAMILIES = [0] * 8 + [1, 1, 2, 3, 3, 4, 5, 6]
ATLAS = Atlas([Language(f"l{index}", (f"F{family}",)) for index, family in enumerate(FAMILIES)])
LABELS = np.array([0, 1, 0, 0, 2, 0, 0, 1, 1, 0, 2, 0, 1, 2, 0, 0])


def parallel_halves(linked):
    """Each sentence ends in the number of its meaning."""
    builder = CorpusBuilder(None)
    for meaning in range(20):
        nodes = [
            builder.add(code, f"{code} {meaning}", position="" if linked else str(meaning))
            for index, code in enumerate(ATLAS.codes)
            if meaning <= 6 + index
        ]
        for node in nodes[1:] if linked else ():
            builder.link(nodes[0], node)
    return draw_halves(builder.build(), ATLAS.codes, 15, seed=0)


@pytest.mark.parametrize("linked", [True, False])
def test_folds_share_no_family_and_no_meaning_and_weigh_languages_equally(linked):
    halves = parallel_halves(linked)
    sample = Items.of(halves.sentences)
    language = np.array([ATLAS.codes.index(code) for code in sample.languages])
    meaning = np.array([sentence.text.split()[1] for sentence in sample.sentences])
    feature = HeldOutFeature("f", ("a", "b", "c"), np.arange(16), LABELS)
    task = held_out_task(feature, Level(ATLAS, "family", {}, HeldOutSettings()), sample, halves)
    tested = []
    for fold in task.folds:
        parts = (fold.train, fold.validation, fold.test)
        families = [set(ATLAS.families[language[part.rows]]) for part in parts]
        assert all(families)
        assert sum(map(len, families)) == len(set.union(*families)) == 7
        seen = np.r_[fold.train.rows, fold.validation.rows]
        assert not set(meaning[seen]) & set(meaning[fold.test.rows])
        assert all((part.labels == LABELS[language[part.rows]]).all() for part in parts)
        totals = np.bincount(language[fold.train.rows], fold.train.weights, 16)
        for label in range(3):
            own = totals[(label == LABELS) & (totals > 0)]
            assert own == pytest.approx(totals.sum() / 3 / len(own), rel=1e-5)
        tested += fold.test.rows.tolist()
    assert sorted(tested) == list(range(len(sample.sentences)))
    # Each vote comes from the language's own sentences.
    assert (
        task.pool([language[fold.test.rows] % 3 for fold in task.folds]) == np.arange(16) % 3
    ).all()
