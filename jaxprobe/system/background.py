"""Host work done on other threads, so that the devices need not wait for it."""

import collections
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Worker:
    """Starts calls in order. One that fails raises from a later `submit`, or from `wait`."""

    def __init__(self, backlog: int = 1, threads: int = 1) -> None:
        self._backlog = backlog
        self._threads = ThreadPoolExecutor(threads)
        self._pending: collections.deque[Future[Any]] = collections.deque()

    def submit(self, work: Callable[..., object], *arguments: Any) -> None:
        """Waits while the backlog is full, which bounds memory."""
        self.wait(self._backlog - 1)
        self._pending.append(self._threads.submit(work, *arguments))

    def wait(self, left: int = 0) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown()
        if kind is None:
            self.wait()


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """`map`, which works on the next few items while the caller uses this one."""
    with ThreadPoolExecutor(ahead) as threads:
        started: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            started.append(threads.submit(work, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def start(work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Runs `work` on a thread that does not keep the process from ending."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def interleaved(generators: Sequence[Generator[Item, None, None]]) -> Generator[Item, None, None]:
    """The items of all, as they come. Each runs on its own thread, and is closed at the end."""
    if len(generators) == 1:
        yield from generators[0]
        return
    try:
        with ThreadPoolExecutor(len(generators)) as threads:
            end: Any = object()
            asked = {threads.submit(next, source, end): source for source in generators}
            while asked:
                for future in wait(asked, return_when=FIRST_COMPLETED).done:
                    source = asked.pop(future)
                    if (item := future.result()) is not end:
                        asked[threads.submit(next, source, end)] = source
                        yield item
    finally:
        for source in generators:
            source.close()
