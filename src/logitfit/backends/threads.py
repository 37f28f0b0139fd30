"""Shares blocks among threads, with BLAS held to one thread each.

Results are combined in the order of the blocks, and BLAS never splits a product, so a result does
not depend on the number of threads.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, Generic, TypeVar

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Total = TypeVar("Total")

_requested: ContextVar[int | None] = ContextVar("threads", default=1)


@cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_threads(counts: list[int]) -> None:
    for blas, count in zip(_blas_libraries(), counts, strict=True):
        if blas.get_num_threads() != count:
            blas.set_num_threads(count)
            # threadpoolctl 3.8 would now ignore every other thread, such as the one that restores.
            getattr(blas, "clear_controlling_thread", lambda: None)()


@cache
def _cores() -> int:
    return int(joblib.cpu_count())  # heeds affinity and container quotas


class _Shared:
    """What concurrent sessions share: the helper threads, and the BLAS settings to restore."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.callers: dict[int, int] = {}  # open sessions, by thread
        self.blas_threads: list[int] = []
        self.pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="logitfit")

    def enter(self) -> None:
        caller = threading.get_ident()
        with self.lock:
            if not self.callers:
                self.blas_threads = [blas.get_num_threads() or 1 for blas in _blas_libraries()]
                _set_blas_threads([1] * len(self.blas_threads))
            self.callers[caller] = self.callers.get(caller, 0) + 1

    def leave(self) -> None:
        caller = threading.get_ident()
        with self.lock:
            self.callers[caller] -= 1
            if not self.callers[caller]:
                del self.callers[caller]
            if not self.callers:
                self.restore()

    def restore(self) -> None:
        _set_blas_threads(self.blas_threads)

    def helpers(self, n_jobs: int | None) -> int:
        """Return how many threads may join the caller's."""
        if n_jobs is None:
            # joblib's workers and threadpoolctl's users state their share by limiting BLAS.
            n_jobs = min([_cores(), *self.blas_threads])
        elif n_jobs < 0:
            n_jobs += _cores() + 1
        return min(n_jobs - 1, _cores() - len(self.callers))


_shared = _Shared()


def _after_fork() -> None:
    # The child has none of the parent's threads: neither its helpers nor its other fits.
    if _shared.callers:
        _shared.restore()
    _Shared.__init__(_shared)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Session:
    """While this is open, `fold` may use `n_jobs` threads."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs
        # Overflow in a trial step is expected, and is seen in the result.
        self.quiet = np.errstate(all="ignore")

    def __enter__(self) -> None:
        _shared.enter()
        self.token = _requested.set(self.n_jobs)
        self.quiet.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.quiet.__exit__(*exception)
        _requested.reset(self.token)
        _shared.leave()


class _Job(Generic[Item, Total]):
    """Items that several threads take one at a time."""

    total: Total

    def __init__(
        self,
        function: Callable[[Item], Total],
        items: Sequence[Item],
        combine: Callable[[Total, Total], Total],
    ) -> None:
        self.function = function
        self.combine = combine
        self.queue = enumerate(items)
        self.lock = threading.Lock()
        self.waiting: dict[int, Total] = {}
        self.combined = 0
        self.failed = False

    def work(self) -> None:
        try:
            for index, item in self.queue:
                if self.failed:
                    return
                self._hand_in(index, self.function(item))
        except BaseException:
            self.failed = True
            raise

    def _hand_in(self, index: int, result: Total) -> None:
        with self.lock:
            self.waiting[index] = result
            while self.combined in self.waiting:
                result = self.waiting.pop(self.combined)
                self.total = self.combine(self.total, result) if self.combined else result
                self.combined += 1


def fold(
    function: Callable[[Item], Total],
    items: Sequence[Item],
    combine: Callable[[Total, Total], Total],
) -> Total:
    """Apply a function to each item, on several threads, and combine the results in order."""
    if len(items) == 1:
        return function(items[0])
    job = _Job(function, items, combine)
    count = min(_shared.helpers(_requested.get()), len(items) - 1)
    helpers = [_shared.pool.submit(copy_context().run, job.work) for _ in range(count)]
    try:
        job.work()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
    return job.total
