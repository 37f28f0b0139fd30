"""Rows that stay on the workers of a Dask cluster. A pass is one task for each worker."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from logitfit.backends import Backend
from logitfit.data.block import Block, Layout
from logitfit.data.passes import Results, Sweep
from logitfit.data.source import COPY_SHARE, Meter, Source

_ROUND_SECONDS = 0.01  # a rough time to hand out a task to each worker, and gather the results
_SAMPLE_HEADROOM = 0.95  # keeps a sample clear of the largest size that may be copied


class Shard:
    """The parts that one worker holds. Dask can make it again if that worker is lost."""

    def __init__(self, parts: Sequence[Block]) -> None:
        self.parts = parts

    def transformed(self, functions: Sequence[Callable[[Block], Block]]) -> list[Block]:
        """Return the parts, after each function in turn."""
        return [
            reduce(lambda block, function: function(block), functions, part) for part in self.parts
        ]


def on_worker(backend: Backend, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on the worker's own device, with as many threads as the worker has."""
    from distributed import get_worker

    with backend.session(get_worker().state.nthreads):
        return function(*arguments)


def _run(sweep: Sweep, functions: Sequence[Callable[[Block], Block]], shard: Shard) -> Results:
    return sweep.on_parts(shard.transformed(functions), {})


def _copied(functions: Sequence[Callable[[Block], Block]], shard: Shard) -> Shard:
    return Shard([part.load() for part in shard.transformed(functions)])


def group_by_worker(client: Any, futures: Sequence[Any]) -> list[tuple[str, list[int]]]:
    """Wait for futures, and return each worker with the places of those that it holds."""
    from distributed import wait

    wait(futures)
    for future in futures:
        if future.status == "error":
            future.result()
    holders, groups = client.who_has(futures), defaultdict(list)
    for place, future in enumerate(futures):
        groups[min(holders[future.key], default="")].append(place)
    return list(groups.items())


def submit(client: Any, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a task on a worker, or anywhere if that worker is gone."""
    near = {"workers": [worker], "allow_other_workers": True} if worker else {}
    return client.submit(function, *arguments, key=None, pure=False, **near)


@dataclass
class ClusterSource(Source):
    """Futures of shards, and the transformations that each pass applies to them."""

    client: Any
    shards: Sequence[tuple[str, Any]]  # a worker's address, and its shard's future
    backend: Backend
    layout: Layout
    meter: Meter
    functions: tuple[Callable[[Block], Block], ...] = ()

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        task = _Task(partial(on_worker, self.backend, function, *arguments, self.functions))
        return [submit(self.client, worker, task, shard) for worker, shard in self.shards]

    def pass_overhead(self) -> float:
        return _ROUND_SECONDS

    def parts(self) -> Iterator[Block]:
        raise ValueError(
            "This solver takes its steps one after another, so it cannot run on a cluster. Use "
            "solver='auto'."
        )

    def run(self, sweep: Sweep) -> Results:
        results = self.client.gather(self._on_each(_run, sweep))
        return reduce(partial(sweep.job.combine, self.backend), results)

    def map(self, function: Callable[[Block], Block], layout: Layout | None = None) -> Source:
        return replace(self, layout=layout or self.layout, functions=(*self.functions, function))

    def copy_allowance(self) -> float:
        return COPY_SHARE * self.layout.nbytes(self.backend)  # the workers share it

    def most_sampled_rows(self) -> int:
        # A larger one would be gathered afresh in every round, which Dask's allocator makes slow.
        return int(_SAMPLE_HEADROOM * COPY_SHARE * self.layout.n_rows)

    def compact(self, most_bytes: float) -> Source:
        if self.layout.nbytes(self.backend) > most_bytes:
            return self
        shards = [
            (worker, copy)
            for (worker, _), copy in zip(self.shards, self._on_each(_copied), strict=True)
        ]
        return replace(self, shards=shards, functions=())


class _Task:
    """Hides a call's arguments from Dask, which would search them for keys and collections."""

    __name__ = "logitfit-pass"

    def __init__(self, call: Callable[[Shard], Any]) -> None:
        self.call = call

    def __call__(self, shard: Shard) -> Any:
        return self.call(shard)
