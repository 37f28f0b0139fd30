"""Dask collections, on the local scheduler and on a cluster of two processes on loopback."""

import itertools
import os
import signal

import numpy as np
import pandas as pd
import pytest

from benchmarks.datasets import embeddings
from logitfit import FirthLogisticRegression, LogisticRegression, summarize
from logitfit.data.cluster import ClusterSource
from tests.reference import assert_keeps_promise, make

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(params=["local", "cluster"])
def scheduler(request):
    return request.getfixturevalue("client") if request.param == "cluster" else None


@pytest.mark.usefixtures("scheduler")
@pytest.mark.parametrize(
    ("classes", "penalty"),
    [(2, {}), (3, {"C": np.inf}), (2, {"C": 0.01, "l1_ratio": 1, "standardize": True})],
    ids=str,
)
def test_arrays_with_mismatched_chunks(classes, penalty):
    X, y = make(20_000, 6, classes)
    order = np.argsort(y)
    X, y, weights = X[order] + [1e5, *[0] * 5], y[order], np.linspace(1, 2, 20_000)
    offset = np.sin(X[:, 1 : 1 + (3 if classes > 2 else 1)])
    lazy = da.from_array(X, (3000, 4))
    model = LogisticRegression(**penalty).fit(
        lazy, da.from_array(y, 7001), weights, offset=da.from_array(offset, 999)
    )
    assert_keeps_promise(model, X, y, weights, offset)
    for method in (model.predict, model.predict_proba, model.decision_function):
        result = method(lazy, offset=offset)
        assert isinstance(result, da.Array)
        np.testing.assert_allclose(result.compute(), method(X, offset=offset), atol=1e-9)


@pytest.mark.usefixtures("scheduler")
def test_frames_with_unknown_and_empty_partitions():
    X, y = make(9000, 3)
    frame = pd.DataFrame(X, columns=list("abc")).assign(
        d=X[:, 0] > 1, y=np.array(["no", "yes"])[y], row=range(9000)
    )
    lazy, frame = (
        table[(table.row > 2000) & (table.b < 1)] for table in (dd.from_pandas(frame, 6), frame)
    )
    columns = list("abcd")
    model = LogisticRegression(penalty=None).fit(lazy[columns], lazy.y)
    assert_keeps_promise(
        model.set_params(C=np.inf), frame[columns].to_numpy(float), frame.y.to_numpy()
    )
    assert model.feature_names_in_.tolist() == columns
    predictions = model.predict(lazy[columns])
    assert model.score(lazy[columns], lazy.y) == model.score(frame[columns], frame.y)
    options = {"cov": "cluster", "groups": frame.row % 50}
    expected = summarize(model, frame[columns], frame.y, **options).cov
    np.testing.assert_allclose(
        summarize(model, lazy[columns], lazy.y, **options).cov, expected, rtol=1e-8
    )
    unknown = lazy[list("abc")].to_dask_array()
    firth = FirthLogisticRegression().fit(unknown, (lazy.y == "yes").astype(bool).to_dask_array())
    np.testing.assert_allclose(
        firth.coef_, FirthLogisticRegression().fit(frame[list("abc")], frame.y).coef_, atol=1e-8
    )
    before = model.predict(frame[columns])
    model.fit(frame[columns], frame.y.iloc[::-1])
    np.testing.assert_array_equal(predictions.compute(), before)


@pytest.mark.usefixtures("scheduler")
def test_bad_input():
    X, y = make(1000, 3)
    X[900, 1] = np.nan
    for labels, message in [(y, "NaN.*column 1"), (y[1:], "inconsistent"), (y + 0.5, "continuous")]:
        with pytest.raises(ValueError, match=message):
            LogisticRegression().fit(da.from_array(X, (300, 3)), da.from_array(labels, 300))


def generated(p=20):
    rng = da.random.default_rng(0)
    X = rng.standard_normal((400_000, p), chunks=(50_000, p))
    return X, X[:, 0] - X[:, 1] + rng.logistic(size=400_000, chunks=50_000) > 0


def bytes_received_by_workers(client):
    return sum(
        client.run(
            lambda dask_worker: sum(entry["total"] for entry in dask_worker.transfer_incoming_log)
        ).values()
    )


def test_rows_stay_on_their_workers(client, monkeypatch):
    X, y = client.persist(list(generated()))
    distributed.wait([X, y])
    sizes, run, before = [], ClusterSource.run, bytes_received_by_workers(client)

    def measuring(source, job):
        results = run(source, job)
        sizes.append(sum(np.size(result) for result in results))
        return results

    monkeypatch.setattr(ClusterSource, "run", measuring)
    model = LogisticRegression().fit(X, y)
    assert bytes_received_by_workers(client) - before <= y.nbytes + 10_000
    assert max(sizes) <= 21**2
    assert len(sizes) < 25
    assert_keeps_promise(model, X.compute(), y.compute())


def test_a_killed_worker_costs_time_and_not_the_result(client, monkeypatch):
    (X, y), rounds, run = generated(5), itertools.count(), ClusterSource.run
    victim = min(client.run(os.getpid).values())

    def killing(source, job):
        if next(rounds) == 4:
            os.kill(victim, signal.SIGKILL)
        return run(source, job)

    monkeypatch.setattr(ClusterSource, "run", killing)
    model = LogisticRegression().fit(X, y)
    assert next(rounds) > 5
    assert_keeps_promise(model, X.compute(), y.compute())


@pytest.mark.usefixtures("scheduler")
def test_embeddings_with_no_room_for_a_whole_hessian(monkeypatch):
    monkeypatch.setattr("logitfit.hessian.options.most_matrix_entries", lambda objective: 0)
    X, y = embeddings(7000, 200, 2)
    model = LogisticRegression().fit(da.from_array(X, (2000, 200)), da.from_array(y, 2000))
    assert_keeps_promise(model, X, y)
