"""Other Python processes, for slow work that would hold this one's interpreter.

A process that runs JAX must not fork, and multiprocessing's other ways would run the user's script
again. So a helper is a new program, which ends when its input closes, however the run ends.
"""

import contextlib
import gc
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
import weakref
from typing import Any


class Helper:
    """Runs one call at a time, and ends when nothing refers to it any more."""

    def __init__(self, first: str | None = None) -> None:
        """`first` names a function for it to call while it waits."""
        path = os.pathsep.join(map(str, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *filter(None, [first])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        )
        self._lock = threading.Lock()
        self.end = weakref.finalize(self, _end, self._process)

    def call(self, function: str, *arguments: object) -> Any:
        """`function` is MODULE:NAME. None means that it failed, and that the helper has ended.

        The caller then does the work itself, where the error can be seen.
        """
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        request = pickle.dumps((function, arguments))
        # A pipe that `end` has closed raises a ValueError.
        with self._lock, contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
            requests.write(request)
            requests.flush()
            return pickle.load(answers)
        return None


_shared = weakref.WeakValueDictionary[str, Helper]()
_sharing = threading.Lock()


def call_in_helper(function: str, *arguments: object) -> Any:
    """As `Helper.call`. Calls of one function that overlap share a helper, and so its imports."""
    try:
        with _sharing:
            helper = _shared[function] = _shared.get(function) or Helper()
    except OSError:  # the system will start no more processes
        return None
    return helper.call(function, *arguments)


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def _serve(*first: str) -> None:
    # Whatever a library prints must stay out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for function in first:
        pkgutil.resolve_name(function)()
    with answers, contextlib.suppress(EOFError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(pkgutil.resolve_name(function)(*arguments), answers)
            answers.flush()


if __name__ == "__main__":
    gc.set_threshold(200_000, 20, 100)  # importing makes many objects, and few of them garbage
    _serve(*sys.argv[1:])
