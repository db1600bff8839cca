"""`geometry`: PCA and then t-SNE of each layer, on a bounded sample."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pydantic
from jaxtyping import Int
from pydantic import Field

from jaxprobe.analyses.base import Analysis, Study
from jaxprobe.config.settings import Config, Settings
from jaxprobe.data.languages import language_or_glottocode
from jaxprobe.encoders.base import Readout
from jaxprobe.errors import JaxprobeError
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder, TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Figure, Points
from jaxprobe.system.progress import progress_bar
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.task import ALL
from jaxprobe.tasks.typology import parse_pairs, select_pairs

_FILE = "geometry.csv"
_KEY = ["encoder", "layer", "pooling", "id"]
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


def finish(studies: Sequence[Study[PairedTask]], folder: RunFolder) -> Iterator[Row]:
    done = {row.probe for row in folder.results.rows() if row.analysis == "geometry"}
    wanted = [
        (study, readout)
        for study in studies
        for readout in study.readouts
        if _key(study, readout).probe not in done
    ]
    for study in studies:
        folder.predictions.add_sentences(study.items, drawn_rows(study.config, study.items))
    if not wanted:
        return
    with progress_bar(f"Projecting {len(wanted)} layers", len(wanted)) as advance:
        for study, readout in wanted:
            rows, points = project(study, readout)
            points = points.astype(dict.fromkeys(points.select_dtypes("float"), "float32"))
            table = folder.table(TableFormat(_FILE, [*_KEY[:-1], *points], len(_KEY)))
            table.update(
                (study.encoder, *readout[:2], *line) for line in points.astype(str).to_numpy()
            )
            yield from rows
            advance(1)


def _key(study: Study[PairedTask], readout: Readout) -> Row:
    return Row("typology", ALL, "geometry", study.encoder, str(readout.layer), readout.pooling)


def project(study: Study[PairedTask], readout: Readout) -> tuple[list[Row], pd.DataFrame]:
    """The scores, and each sentence's id, language, principal components and t-SNE point."""
    # Too slow to import for a dry run.
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
    from sklearn.neighbors import NearestNeighbors

    items, settings, key = study.items, Keys.of(study.config).geometry, _key(study, readout)
    rows = drawn_rows(study.config, items)
    vectors = study.vectors[readout].read(rows).astype(np.float64)
    names = items.languages[rows]

    dimensions = min(settings.dimensions, *vectors.shape)
    if np.ptp(vectors, axis=0).max() <= 1e-5 * np.abs(vectors).max():
        # Layer 0's first token is the same in every sentence: there is nothing to draw.
        components, points = np.zeros((len(rows), dimensions)), np.zeros((len(rows), 2))
        scores = [key.scored("explained_variance", 0, len(rows))]
    else:
        pca = PCA(dimensions, svd_solver="full")
        components = pca.fit_transform(vectors)
        perplexity = min(settings.perplexity, (len(rows) - 1) / 3)
        points = TSNE(perplexity=perplexity, random_state=0).fit_transform(components)
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(rows) - 1)).fit(components)
        alike = names[search.kneighbors(return_distance=False)] == names[:, None]
        scores = [
            key.scored("explained_variance", pca.explained_variance_ratio_.sum(), len(rows)),
            key.scored("same_language_neighbours", alike.mean(), len(rows)),
        ]
    coordinates = pd.DataFrame(
        {"id": items.ids[rows], "language": names}
        | {f"pc{index}": column for index, column in enumerate(components.T, 1)}
        | {f"tsne{index}": column for index, column in enumerate(points.T, 1)}
    )
    return scores, coordinates


def show(runs: Collection) -> Iterator[Figure]:
    points = runs.table(_FILE, [*_KEY, "language", "tsne1", "tsne2"], _KEY)
    x, y = (pd.to_numeric(points[axis], errors="coerce") for axis in ("tsne1", "tsne2"))
    points = points.assign(x=x, y=y, group=points.language, head="")
    for series, own in arrange.with_series(points).groupby("series", sort=False):
        layers = arrange.in_layer_order(own.groupby("layer").size().to_frame()).index
        yield Figure(
            f"typology tsne {series}",
            f"t-SNE of the principal components of {series}, by layer. A point is a sentence.",
            Points({f"Layer {layer}": own[own.layer == layer] for layer in layers}),
        )


ANALYSIS = Analysis(
    finish=finish,
    show=show,
    method="Layers were projected with PCA and then t-SNE.",
    takes=PairedTask,
    languages=languages,
    rows=lambda experiment, items: drawn_rows(experiment.config, items),
    settings=Keys,
    is_slow=True,
)
