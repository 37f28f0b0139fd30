"""Takes in Dask partitions that stay on a cluster's workers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from logitfit.backends import Backend
from logitfit.data import Block, Layout
from logitfit.data.cluster import ClusterSource, Shard, group_by_worker, on_worker, submit
from logitfit.data.source import Meter
from logitfit.data.training import TrainingSet, class_totals
from logitfit.estimators import inputs, intake, labels
from logitfit.estimators.intake import Labelled
from logitfit.estimators.partitions import aligned

_N_FIELDS = 4  # of a partition: X, y, weights and offset


def _of_partition(pieces: Sequence[Any], index: int) -> Sequence[Any]:
    return pieces[_N_FIELDS * index : _N_FIELDS * (index + 1)]


def _first_shard(backend: Backend, starts: Sequence[int], *pieces: Any) -> tuple[Shard, list[Any]]:
    """Check a worker's partitions. Each block's labels are numbered among its own classes."""
    blocks, classes = [], []
    for index, start in enumerate(starts):
        X, y, weights, offset = _of_partition(pieces, index)
        own, codes = labels.encode(labels.check_labels(y, "fit"))
        X, codes = inputs.check_features(X), backend.asarray(codes)
        blocks.append(intake.as_block(X, codes, weights, offset, backend, start=start))
        classes.append(own)
    return Shard(blocks), classes


def _describe_parts(checked: tuple[Shard, list[Any]]) -> list[tuple[Any, ...]]:
    return [
        (own, class_totals(b, len(own)), Layout.of(b.X), b.offset is not None and b.offset.shape[0])
        for b, own in zip(checked[0].parts, checked[1], strict=True)
    ]


def _final_shard(places: dict[Any, int], dtype: Any, checked: tuple[Shard, list[Any]]) -> Shard:
    def in_order(block: Block, own: Any) -> Block:
        codes = labels.renumber(
            block.labels, [places[label] for label in own.tolist()], block.X.backend
        )
        return replace(block.with_matrix(block.X.astype(dtype)), labels=codes)

    return Shard(list(map(in_order, checked[0].parts, checked[1])))


def _checked_shards(client: Any, backend: Backend, partitions: list[Any]) -> list[tuple[str, Any]]:
    """Return each worker, with the future of its `_first_shard`."""
    lazy = [piece for _, pieces in partitions for piece in pieces]
    futures, shards = client.compute(lazy, optimize_graph=False), []
    for worker, places in group_by_worker(client, futures[::_N_FIELDS]):
        starts = [partitions[i][0] for i in places]
        pieces = [future for i in places for future in _of_partition(futures, i)]
        check = partial(on_worker, backend, _first_shard, backend, starts)
        shards.append((worker, submit(client, worker, check, *pieces)))
    return shards


def on_cluster(
    client: Any, backend: Backend, X: Any, y: Any, sample_weight: Any, offset: Any
) -> Labelled:
    """Keep the partitions in the workers' memory, and find their classes."""
    X = client.persist(X)  # so that finding its lengths does not compute it twice
    partitions = aligned(X, y=y, sample_weight=sample_weight, offset=offset)
    checked = _checked_shards(client, backend, partitions)
    count = partial(on_worker, backend, _describe_parts)
    answers = client.gather([submit(client, worker, count, shard) for worker, shard in checked])
    owns, counts, layouts, n_offsets = zip(*reduce(add, answers), strict=True)
    found = [label for own in owns for label in own.tolist()]
    classes = labels.merge_classes(set(found), {own.dtype for own in owns})
    layout = reduce(add, layouts)
    if any(part.dtype != layout.dtype for part in layouts):
        layout = replace(layout, dtype=backend.xp.float64)
    labels.check_class_count(classes, layout.n_rows)
    if offset is not None:
        inputs.check_offset_scores(n_offsets[0], len(classes))
    numbers = {label: place for place, label in enumerate(classes.tolist())}
    totals = np.bincount([numbers[label] for label in found], np.concatenate(counts))
    finish = partial(on_worker, backend, _final_shard, numbers, layout.dtype)
    shards = [(worker, submit(client, worker, finish, shard)) for worker, shard in checked]
    source = ClusterSource(client, shards, backend, layout, Meter(per_pass=layout.entries))
    return Labelled(TrainingSet(source, totals), classes)
