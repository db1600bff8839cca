import contextlib
from unittest import mock

from jaxprobe.probes import convex, prediction
from jaxprobe.probes.training import scheduler


@contextlib.contextmanager
def as_accelerator():
    """CPU devices get the programs that a GPU or TPU would."""
    with contextlib.ExitStack() as stack:
        for module in (convex, prediction, scheduler):
            stack.enter_context(mock.patch.object(module, "runs_on_cpu", lambda _: False))
        yield
