"""The processes or threads that decode images."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from ..cores import allowed_cores
from ..errors import UserError
from .decoding import allow_large_images, formats
from .records import Record

MAX_WORKERS = 32
CHUNKS_PER_WORKER = 3

Result = TypeVar("Result")


def exit_with_parent() -> None:
    """A worker that outlived a killed run would keep holding its locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def start_process() -> None:
    gc.freeze()  # a collection would touch, and so copy, every object that was inherited
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    allow_large_images()
    threading.Thread(target=exit_with_parent, daemon=True).start()


def forks_processes() -> bool:
    [default, *_] = multiprocessing.get_all_start_methods()
    return (multiprocessing.get_start_method(allow_none=True) or default) == "fork"


class Workers:
    """Files are decoded in processes. What is in memory is decoded in threads, so that it need not be copied.

    So are files where processes are not forked, as on a Mac: each would start by running the user's script again.
    """

    def __init__(self, in_memory: bool) -> None:
        self.count = min(allowed_cores(), MAX_WORKERS)
        formats()  # loads Pillow's plug-ins once, and not in every worker
        self.pool: Executor
        if in_memory:
            self.pool = ThreadPoolExecutor(self.count)
        elif not forks_processes():
            self.pool = ThreadPoolExecutor(self.count, initializer=allow_large_images)
        else:
            self.pool = ProcessPoolExecutor(self.count, initializer=start_process)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def map(
        self, function: Callable[[list[Record]], Result], chunks: Iterable[list[Record]]
    ) -> Iterator[tuple[list[Record], Result]]:
        """Each chunk with its result, in order, with a bounded amount of work in flight."""
        pending: deque[tuple[list[Record], Future[Result]]] = deque()
        try:
            for chunk in chunks:
                pending.append((chunk, self.pool.submit(function, chunk)))
                if len(pending) == CHUNKS_PER_WORKER * self.count:
                    yield pending[0][0], pending[0][1].result()
                    pending.popleft()
            while pending:
                yield pending[0][0], pending[0][1].result()
                pending.popleft()
        except BrokenExecutor as error:
            near = next(filter(None, [*(records for records, _ in pending), chunk]), [Record("the end")])
            raise UserError(f"A decoder crashed or ran out of memory, near {near[0].source!r}.") from error
