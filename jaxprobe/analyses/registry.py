"""The analyses, by the names that `--analyses` takes. The report shows them in this order."""

from collections.abc import Iterable

from jaxprobe.analyses.base import Analysis
from jaxprobe.analyses.causal import intervene, language_neurons, lens, preference, sparse
from jaxprobe.analyses.general import (
    compare,
    leace,
    mdl,
    probe,
    retrieval,
    scalar_mix,
    selectivity,
    shuffled,
    similarity,
    transfer,
    users,
)
from jaxprobe.analyses.held_out import analysis as verdicts
from jaxprobe.analyses.typology import geometry, neutralise, paper_figures, partner_swap, subsets
from jaxprobe.config.settings import Config
from jaxprobe.tasks.sources.registry import SOURCES

ANALYSES: dict[str, Analysis] = {
    "verdicts": verdicts.ANALYSIS,
    "typology_figures": paper_figures.TYPOLOGY,
    "sentence_figures": paper_figures.SENTENCE,
    "preference": preference.ANALYSIS,
    "intervene": intervene.ANALYSIS,
    "probe": probe.ANALYSIS,
    "scalar_mix": scalar_mix.ANALYSIS,
    "shuffled": shuffled.ANALYSIS,
    "mdl": mdl.ANALYSIS,
    "leace": leace.LEACE,
    "erase": leace.ERASE,
    "compare": compare.ANALYSIS,
    "geometry": geometry.ANALYSIS,
    "self_neutralise": neutralise.SELF,
    "cross_neutralise": neutralise.CROSS,
    "questions": subsets.QUESTIONS,
    "partner_swap": partner_swap.ANALYSIS,
    "unseen": subsets.UNSEEN,
    "selectivity": selectivity.ANALYSIS,
    "transfer": transfer.ANALYSIS,
    "retrieval": retrieval.ANALYSIS,
    "similarity": similarity.ANALYSIS,
    "sparse": sparse.ANALYSIS,
    "language_neurons": language_neurons.ANALYSIS,
    "lens": lens.ANALYSIS,
}


def with_users(names: Iterable[str]) -> dict[str, Analysis]:
    """Ours, and then those of `names` that users added."""
    return ANALYSES | {name: users.as_analysis(name) for name in names if name not in ANALYSES}


def offered(design: str) -> list[str]:
    """The analyses that can be named for a design's tasks."""
    return [name for name, analysis in _suited(design).items() if not analysis.follows]


def chosen(config: Config) -> dict[str, Analysis]:
    """Those that a config names, in its order, after those that follow them."""
    names = set(config.analyses)
    suited = _suited(config.design)
    followers = {name: suited[name] for name in suited if names.intersection(suited[name].follows)}
    return followers | {name: suited[name] for name in config.analyses}


def _suited(design: str) -> dict[str, Analysis]:
    task_type = SOURCES[design].task_type
    return {
        name: analysis
        for name, analysis in with_users(users.MEASURES.all()).items()
        if issubclass(task_type, analysis.takes)
    }
