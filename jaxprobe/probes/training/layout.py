"""What the trainer's programs are compiled for: the kind of job, and the sizes of their loops."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxprobe.probes.heads import Head
from jaxprobe.probes.job import Job
from jaxprobe.probes.trees import pack_count
from jaxprobe.system.devices import next_power_of_two, tuning_for

_PACK_MULTIPLE, _LARGEST_ROOMY_PACK = 64, 1024
# A device that takes its jobs in turn holds a few, so that it never waits for the next.
_QUEUE = 4
# The weights of all the jobs that an accelerator holds, and of those that step together. Each
# weight takes 16 bytes, with its moments and its best value.
_WEIGHTS_HELD, _WEIGHTS_STEPPED = 2**27, 2**24
_MOST_HELD, _WIDEST = 1024, tuning_for("gpu").jobs_per_device
# Each width is compiled for, and below the narrowest a step costs no less.
_NARROWING, _NARROWEST = 4, 8
_SHORTEST_STRETCH, _LONGEST_STRETCH = 8, 64
_LEAST_BLOCK, _VALUES_PER_BLOCK = 256, 2**21
_MOST_STARTED = 32


@dataclasses.dataclass(frozen=True)
class Bucket:
    """What jobs must agree on to train side by side."""

    head: Head
    optimizer: str
    # Even a zero L2 term makes XLA copy the weights at every step, so it is compiled out.
    has_l2: bool
    batch_size: int
    matmul_precision: str
    # For distances: the longest sentence, rounded up.
    longest: int = 0

    @classmethod
    def of(cls, job: Job, matmul_precision: str) -> "Bucket":
        settings, longest = job.settings, 0
        if job.objective == "distances":
            longest = max(np.asarray(split.lengths).max() for split in (job.train, job.validation))
        return cls(
            Head.of(job),
            settings.optimizer,
            settings.l2 > 0,
            settings.batch_size,
            matmul_precision,
            _whole_pack(longest),
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one device works on a bucket's jobs.

    In turn, it takes one job at a time, and loops for just as long as that needs. Side by side, it
    takes `width` at once, every loop has a fixed length, and spare turns are masked.
    """

    bucket: Bucket
    is_side_by_side: bool
    # Jobs that it holds; and that are started or read out, trained, and validated at once.
    slots: int
    group: int
    width: int
    checked: int
    # Steps whose batches and masks are drawn together.
    stretch: int
    # Rows that are summed together, and for distances, words that are packed together.
    block: int
    pack: int
    # None, in turn.
    train_blocks: int | None = None
    validation_blocks: int | None = None


def layouts(
    bucket: Bucket, jobs: Sequence[Job], devices: int, widest: int | None, is_cpu: bool
) -> list[Layout]:
    """One for each width, from the widest down. They differ only in `width` and `checked`.

    A CPU has one width, because widths round differently, and it promises to resume exactly.
    """
    steps = np.array([job.steps_per_epoch for job in jobs])
    if is_cpu and (widest or 1) == 1:
        stretch = _LONGEST_STRETCH if steps.max() > 2 * _LONGEST_STRETCH else _SHORTEST_STRETCH
        return [Layout(bucket, False, _QUEUE, 1, 1, 1, stretch, _LEAST_BLOCK, bucket.longest)]

    head, each = bucket.head, -(-len(jobs) // devices)
    widest = widest or min(_WIDEST, _power_of_two_within(_WEIGHTS_STEPPED // head.weight_count))
    widths = [widest if is_cpu else min(widest, next_power_of_two(each))]
    while not is_cpu and widths[-1] // _NARROWING >= _NARROWEST:
        widths.append(widths[-1] // _NARROWING)
    most_held = min(_MOST_HELD, _power_of_two_within(_WEIGHTS_HELD // head.weight_count))
    slots = max(widths[0], min(next_power_of_two(each), most_held))
    # The end of an epoch idles for half a stretch on average.
    stretch = next_power_of_two(int(np.median(steps))) // 4
    stretch = min(max(stretch, _SHORTEST_STRETCH), _LONGEST_STRETCH)
    # The share of the jobs that end an epoch in a stretch, and a margin.
    due = min(1.25 * np.mean(1 / np.ceil(steps / stretch)), 1)

    validations = {job.validation for job in jobs}
    block = _power_of_two_within(_VALUES_PER_BLOCK // (head.mixed_layers * head.width))
    block = max(min(block, next_power_of_two(max(map(len, validations)))), _LEAST_BLOCK)
    pack, validation_blocks = 0, -(-max(map(len, validations)) // block)
    if head.objective == "distances":
        # Most batches then fit in one.
        roomy = min(
            1.25 * max(len(job.train) / job.steps_per_epoch for job in jobs), _LARGEST_ROOMY_PACK
        )
        pack = max(bucket.longest, _whole_pack(roomy))
        validation_blocks = max(pack_count(split, pack) for split in validations)
    train_blocks = -(-max(len(job.train) for job in jobs) // block) if head.standardise else 0
    return [
        Layout(
            bucket,
            is_side_by_side=True,
            slots=slots,
            group=min(slots, _MOST_STARTED),
            width=width,
            checked=math.ceil(due * width),
            stretch=stretch,
            block=block,
            pack=pack,
            train_blocks=train_blocks,
            validation_blocks=validation_blocks,
        )
        for width in widths
    ]


def _whole_pack(words: float) -> int:
    return math.ceil(words / _PACK_MULTIPLE) * _PACK_MULTIPLE


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)
