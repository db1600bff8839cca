"""`geometry`: PCA and then t-SNE of each layer, on a bounded sample."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pydantic
from jaxtyping import Int
from pydantic import Field

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.config.settings import Config, Settings
from jaxprobe.data.languages import language_or_glottocode
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Lines, RunFolder, TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Figure, Points
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.task import ALL
from jaxprobe.tasks.typology import parse_pairs, select_pairs
from jaxprobe.vectors.matrices import Vectors

_FILE = "geometry.csv"
_KEY = ["encoder", "layer", "pooling", "site", "id"]
_NEIGHBOURS = 10


class GeometrySettings(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    # Any languages of the corpus. None means the run's test languages.
    languages: tuple[str, ...] | None = Field(default=None, min_length=1)
    # In all, shared equally between the languages.
    sentences: int = Field(default=2100, ge=10)
    dimensions: int = Field(default=10, ge=2)
    perplexity: float = Field(default=30.0, gt=0)


class Keys(Settings, frozen=True):
    geometry: GeometrySettings = GeometrySettings()

    fixed_keys = ("geometry",)


def languages(config: Config) -> list[str]:
    pairs = select_pairs(config.languages, parse_pairs(config.pairs))
    spellings = Keys.of(config).geometry.languages or [pair.test for pair in pairs]
    for spelling in spellings:
        if language_or_glottocode(spelling) is None:
            raise JaxprobeError(f"geometry.languages: {spelling!r} is not a language code or name.")
    return list(dict.fromkeys(filter(None, map(language_or_glottocode, spellings))))


def drawn_rows(config: Config, items: Items) -> Int[np.ndarray, "row"]:
    """An equal share of each language's sentences, leaving out those used for validation."""
    scored = [rows[~items.is_validation[rows]] for rows in map(items.rows_of, languages(config))]
    share = max(Keys.of(config).geometry.sentences // len(scored), 2)
    return np.concatenate([rows[:share] for rows in scored])


def plan(study: Study[PairedTask]) -> Iterator[Trial[PairedTask]]:
    """PCA reads the vectors while they are loaded. t-SNE is slow, and waits for a later round."""
    rows, settings = drawn_rows(study.config, study.items), Keys.of(study.config).geometry
    ids, names = study.items.ids[rows], study.items.languages[rows]
    for readout in study.readouts:
        vectors = study.vectors[readout]
        compute = functools.partial(_principal_components, vectors, rows, settings.dimensions)
        job = Calculation(compute, ["pca", settings.dimensions], [(vectors, rows)])
        key = study.key("geometry", study.tasks[0], readout)._replace(task=ALL)
        yield Trial(key, study.tasks[0], [job], functools.partial(_project, ids, names, settings))


def _principal_components(vectors: Vectors, rows: Int[np.ndarray, "row"], most: int) -> Arrays:
    from sklearn.decomposition import PCA  # slow to import

    sample = vectors.read(rows).astype(np.float64)
    dimensions = min(most, *sample.shape)
    if np.ptp(sample, axis=0).max() <= 1e-5 * np.abs(sample).max():
        # Layer 0's first token is the same in every sentence: there is nothing to draw.
        return {"components": np.zeros((len(rows), dimensions)), "explained": np.zeros(())}
    pca = PCA(dimensions, svd_solver="full")
    components = pca.fit_transform(sample)
    return {"components": components, "explained": pca.explained_variance_ratio_.sum()}


def _project(
    ids: np.ndarray,
    names: np.ndarray,
    settings: GeometrySettings,
    trial: Trial[PairedTask],
    outcomes: Sequence[Arrays],
) -> Findings:
    components, key = outcomes[0]["components"], trial.key
    perplexity = min(settings.perplexity, (len(ids) - 1) / 3)

    def list_points(_: Trial[PairedTask], outcomes: Sequence[Arrays]) -> Findings:
        if "neighbours" in outcomes[0]:
            alike = names[outcomes[0]["neighbours"]] == names[:, None]
            yield key.scored("same_language_neighbours", alike.mean(), len(ids))
        numbers = np.hstack([components, outcomes[0]["points"]]).astype(np.float32).astype(str)
        axes = [f"pc{index + 1}" for index in range(components.shape[1])] + ["tsne1", "tsne2"]
        lines = zip(ids.tolist(), names.tolist(), numbers.tolist(), strict=True)
        yield Lines(
            TableFormat(_FILE, [*_KEY, "language", *axes], len(_KEY)),
            [
                (key.encoder, key.layer, key.pooling, key.site, id_, name, *own)
                for id_, name, own in lines
            ],
        )

    yield key.scored("explained_variance", float(outcomes[0]["explained"]), len(ids))
    job = Calculation(
        functools.partial(_tsne, components, perplexity), ["tsne", components, perplexity]
    )
    yield Trial(key, trial.task, [job], list_points, is_slow=True)


def _tsne(components: np.ndarray, perplexity: float) -> Arrays:
    from sklearn.manifold import TSNE
    from sklearn.neighbors import NearestNeighbors

    if not components.any():
        return {"points": np.zeros((len(components), 2))}
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(components) - 1)).fit(components)
    return {
        "points": TSNE(perplexity=perplexity, random_state=0).fit_transform(components),
        "neighbours": search.kneighbors(return_distance=False),
    }


def finish(studies: Sequence[Study[PairedTask]], folder: RunFolder) -> list[Row]:
    """Lists the sentences, so that a point's id leads to its text."""
    for study in studies:
        folder.predictions.add_sentences(study.items, drawn_rows(study.config, study.items))
    return []


def show(runs: Collection) -> Iterator[Figure]:
    columns = [column for column in _KEY if column != "site"] + ["language", "tsne1", "tsne2"]
    points = runs.table(_FILE, columns, _KEY, optional=["site"])
    x, y = (pd.to_numeric(points[axis], errors="coerce") for axis in ("tsne1", "tsne2"))
    points = points.assign(
        x=x, y=y, group=points.language, site=points.site.replace("", "residual")
    )
    for series, own in arrange.with_series(points).groupby("series", sort=False):
        layers = arrange.in_layer_order(own.groupby("layer").size().to_frame()).index
        yield Figure(
            f"typology tsne {series}",
            f"t-SNE of the principal components of {series}, by layer. A point is a sentence.",
            Points({f"Layer {layer}": own[own.layer == layer] for layer in layers}),
            is_main=True,
        )


ANALYSIS = Analysis(
    plan=plan,
    finish=finish,
    show=show,
    method="Layers were projected with PCA and then t-SNE.",
    takes=PairedTask,
    languages=languages,
    settings=Keys,
)
