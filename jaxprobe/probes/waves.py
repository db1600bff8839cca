"""Dividing jobs into waves whose vectors fit in memory, and laying a wave's vectors out."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float32, Int

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Calculation
from jaxprobe.probes.job import Job, MinusCentroid
from jaxprobe.system.budget import Budget
from jaxprobe.system.memory import format_size
from jaxprobe.vectors.demand import Lots, encoded_beneath
from jaxprobe.vectors.matrices import Read, Rows, Vectors, mean_of
from jaxprobe.vectors.table import Table

AnyJob = Job | Calculation

# Rows are numbered in 32 bits, and a table's size is rounded up.
_MOST_ROWS = 2**30


def vector_budget(memory_limit: str | None, devices: tuple[jax.Device, ...]) -> int:
    return Budget.measure(memory_limit, devices).for_vectors()


def reads_of(jobs: Iterable[AnyJob]) -> Iterator[Read]:
    for job in jobs:
        if isinstance(job, Calculation):
            yield from job.reads
        else:
            parts = [job.train.rows, job.validation.rows, job.test.rows]
            yield from itertools.product(job.vectors, parts + [view.rows for view in job.views])


def matrices_of(job: AnyJob) -> tuple[Vectors, ...]:
    """What must be on the devices: a probe's own matrices, and any encoder's beneath those."""
    own = job.vectors if isinstance(job, Job) else ()
    read = own or [matrix for matrix, _ in reads_of([job])]
    return tuple(dict.fromkeys([*own, *itertools.chain(*map(encoded_beneath, read))]))


@dataclasses.dataclass
class Wave:
    matrices: list[Vectors]
    job_indices: list[int]

    @property
    def width(self) -> int:
        return self.matrices[0].width

    @property
    def rows(self) -> int:
        return sum(matrix.count for matrix in self.matrices)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def joined(self, other: "Wave") -> "Wave":
        matrices = list(dict.fromkeys(self.matrices + other.matrices))
        return Wave(matrices, self.job_indices + other.job_indices)


def plan_waves(
    jobs: Sequence[AnyJob], budget: int, lots: Lots | None = None, usual: float = math.inf
) -> list[Wave]:
    """Without `lots`, a wave has one width.

    With them, waves follow the order of encoding. Jobs that wait for the same lot stay together
    if they fit in `budget`, and others join them up to the `usual` size.
    """
    users: dict[tuple[Vectors, ...], list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        users[matrices_of(job)].append(index)
    groups: dict[Hashable, list[Wave]] = defaultdict(list)
    for matrices, indices in users.items():
        key = lots.awaited_by(matrices) if lots else matrices[0].width
        groups[key].append(Wave(list(matrices), indices))
    if not lots:
        return [wave for parts in groups.values() for wave in _packed(parts, budget)]
    waves: list[Wave] = []
    for wave in (wave for key in sorted(groups) for wave in _packed(groups[key], budget)):  # type: ignore[type-var]
        if waves and _fits(joined := waves[-1].joined(wave), min(budget, usual)):
            waves[-1] = joined
        else:
            waves.append(wave)
    return waves


def _packed(parts: Sequence[Wave], budget: int) -> list[Wave]:
    """Puts each part in the wave to which it adds least."""
    waves: list[Wave] = []
    # Mixes go first, so that jobs on single layers can join them at no cost.
    for part in sorted(parts, key=lambda part: -len(part.matrices)):
        if part.matrices and part.nbytes > budget:
            raise JaxprobeError(
                f"One probe needs {format_size(part.nbytes)} of vectors in memory, and there is "
                f"room for {format_size(max(budget, 0))}. Lower --sentences, leave out scalar_mix, "
                "or raise --memory_limit. If an accelerator is what is full, use --platform=cpu."
            )
        options = [(place, wave.joined(part)) for place, wave in enumerate(waves)]
        if options := [option for option in options if _fits(option[1], budget)]:
            place, joined = min(
                options, key=lambda option: option[1].nbytes - waves[option[0]].nbytes
            )
            waves[place] = joined
        else:
            waves.append(part)
    return waves


def _fits(wave: Wave, budget: float) -> bool:
    return wave.nbytes <= budget and wave.rows <= _MOST_ROWS


class VectorTable(Table):
    """Matrices of one width, one after another. Every job gathers its batches from here."""

    def __init__(
        self, matrices: Sequence[Vectors], mesh: jax.sharding.Mesh, rows: int = 0, fill: bool = True
    ) -> None:
        """It has room for at least `rows`, so that waves of different sizes compile alike."""
        starts = np.cumsum([0, *(matrix.count for matrix in matrices)]).tolist()
        super().__init__(max(rows, starts.pop()), matrices[0].width, mesh)
        self.start_of: dict[Vectors, int] = dict(zip(matrices, starts, strict=True))
        self._centroids: dict[tuple[int, str], np.ndarray] = {}
        for matrix in matrices if fill else ():
            self.copy(self.start_of[matrix], matrix, np.arange(matrix.count))

    def starts(self, job: Job) -> Int[np.ndarray, "layer"]:
        return np.array([self.start_of[matrix] for matrix in job.vectors], np.int32)

    def read_on_device(self, matrix: Vectors, rows: Rows) -> Float32[jax.Array, "row width"]:
        """On the first device. Each length of `rows` may be compiled for."""
        return self.take(self.start_of[matrix] + rows)

    def centroid(self, job: Job, view: MinusCentroid) -> Float32[np.ndarray, "layer width"]:
        keys = [(int(start), view.digest) for start in self.starts(job)]
        for key in keys:
            if key not in self._centroids:
                self._centroids[key] = mean_of(self.take, key[0] + view.rows)
        return np.stack([self._centroids[key] for key in keys])
