"""The metrics, against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as theirs
from sklearn.exceptions import UndefinedMetricWarning

from logitfit import metrics as ours
from logitfit.backends import to_numpy

SCORES = ["precision_score", "recall_score", "f1_score"]
ROWS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 4), st.floats(0.1, 3)), min_size=1, max_size=12
)


def assert_agree(name, place, arrays, **options):
    result = getattr(ours, name)(**{key: place(value) for key, value in arrays.items()}, **options)
    true, predicted, *weights = arrays.values()
    expected = getattr(theirs, name)(true, predicted, sample_weight=[*weights, None][0], **options)
    if not isinstance(result, float):
        assert result.device == place(np.zeros(1)).device
        result = to_numpy(result)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:A single label was found")
@given(
    rows=ROWS,
    weighted=st.booleans(),
    labels=st.sampled_from([None, [3, 0, 1, 2], [0, 1, 2, 3, 9]]),
    fill=st.sampled_from([0, 1, np.nan]),
)
def test_label_metrics(place, rows, weighted, labels, fill):
    true, predicted, weights = map(np.array, zip(*rows, strict=True))
    arrays = {"y_true": true, "y_pred": predicted, "sample_weight": weights if weighted else None}
    for normalize in (True, False):
        assert_agree("accuracy_score", place, arrays, normalize=normalize)
    for normalize in (None, "true", "pred", "all"):
        assert_agree("confusion_matrix", place, arrays, labels=labels, normalize=normalize)
    for name in SCORES:
        for average in ("micro", "macro", "weighted", None):
            assert_agree(name, place, arrays, average=average, labels=labels, zero_division=fill)
        assert_agree(
            name, place, arrays | {"y_true": true > 1, "y_pred": predicted > 1}, zero_division=fill
        )


def test_text_labels():
    true, predicted = list("abbab"), list("abaaa")
    assert ours.f1_score(true, predicted, pos_label="b") == 0.5
    assert ours.confusion_matrix(true, predicted).tolist() == [[2, 0], [2, 1]]


@pytest.mark.parametrize("name", SCORES)
def test_nothing_divides_by_zero(name):
    with pytest.warns(UndefinedMetricWarning):
        assert getattr(ours, name)([0, 0], [0, 0]) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [0, 2, 4])
def test_log_loss(place, columns, dtype):
    rng = np.random.default_rng(0)
    proba = rng.dirichlet(np.ones(columns or 2), 50).astype(dtype)
    proba[:4] = np.eye(columns or 2)[0]
    arrays = {
        "y_true": np.arange(50) % (columns or 2) * 3,
        "y_proba": proba if columns else proba[:, 1],
    }
    assert_agree("log_loss", place, arrays)
    assert_agree("log_loss", place, arrays | {"sample_weight": rng.random(50)}, normalize=False)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("accuracy_score", ([0, 1], [0]), "inconsistent"),
        ("accuracy_score", ([0, 1], ["a", "b"]), "Mix of label"),
        ("accuracy_score", ([0, 1], [0.2, 0.7]), "continuous"),
        ("accuracy_score", ([], []), "empty"),
        ("f1_score", ([0, 1, 2], [0, 1, 2]), "multiclass"),
        ("f1_score", (["a", "b"], ["a", "b"]), "pos_label=1"),
        ("log_loss", ([1, 1], [0.5, 0.5]), "labels="),
        ("log_loss", ([0, 1], [0.5, 1.5]), "outside"),
        ("log_loss", ([0, 1, 2], [0.5, 0.5, 0.5]), "3 classes"),
    ],
)
def test_bad_input(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(ours, name)(*arguments)
