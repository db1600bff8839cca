"""`python -m tests.runs.stopped STAGE SIGNAL FLAG...` runs jaxprobe, and signals it in a stage."""

import itertools
import os
import signal
import sys
from pathlib import Path

from jaxprobe.cli.main import main
from jaxprobe.probes.calculation import Calculation
from jaxprobe.probes.training import slots
from jaxprobe.vectors.shards import ShardFolder

# A method, and which of its calls to stop at.
STAGES = {
    "encoding": (ShardFolder, "add", lambda count, *_: count == 3),
    "training": (slots.Slots, "advance", lambda count, *_: count == 3),
    "calculating": (Calculation, "run", lambda count, *_: count == 5),
    "writing": (Path, "replace", lambda _, __, target: target.name == "results.csv"),
}

if __name__ == "__main__":
    stage, signal_name, *flags = sys.argv[1:]
    owner, name, is_time = STAGES[stage]
    method, calls = getattr(owner, name), itertools.count()

    def signalling(*arguments):
        if is_time(next(calls), *arguments):
            os.kill(os.getpid(), signal.Signals[signal_name])
        return method(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    slots._MOST_STEPS_PER_ROUND = 7  # or these small probes would finish in their first round
    setattr(owner, name, signalling)
    main(["run", *flags])
