"""Saved models, and the way to ONNX."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import RepeatedStratifiedKFold

from logitfit import FirthLogisticRegression, LogisticRegression, LogisticRegressionCV, load, save
from tests.reference import X8, make

X, Y = make(200, 3, 3)
FRAME = pd.DataFrame(X, columns=["a", "ü", "c"])


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (
            LogisticRegression(
                C=np.inf, class_weight={0: 2.0, np.int64(1): 1}, bounds=(None, [np.inf, 1, 2])
            ),
            Y,
        ),
        (
            LogisticRegression(l1_ratio=1, penalty_factor=np.array([1, 0, 2.0])),
            np.array(["x", "yy", "é"], object)[Y],
        ),
        (
            LogisticRegression(solver="sgd", random_state=np.random.RandomState(3)),
            Y.astype(np.uint8),
        ),
        (
            LogisticRegressionCV(
                Cs=2, l1_ratios=(0, 1), cv=RepeatedStratifiedKFold(n_splits=2, n_repeats=2)
            ),
            Y.astype(str),
        ),
        (FirthLogisticRegression(), Y > 0),
    ],
)
def test_a_model_comes_back_whole(model, y, tmp_path):
    save(model.fit(FRAME, y), tmp_path / "model")
    assert [file.name for file in tmp_path.iterdir()] == ["model"]
    loaded = load(str(tmp_path / "model"))
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    for name, value in vars(model).items():
        if name.endswith("_"):
            np.testing.assert_array_equal(getattr(loaded, name), value, strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(FRAME), model.predict_proba(FRAME))
    if not isinstance(model, LogisticRegressionCV):  # whose splits are not seeded
        np.testing.assert_array_equal(loaded.fit(FRAME, y).coef_, model.fit(FRAME, y).coef_)
    assert str(loaded.get_params().get("cv")) == str(model.get_params().get("cv"))


def test_online_training_goes_on_after_loading(tmp_path):
    model = LogisticRegression(random_state=0).partial_fit(X[:100], Y[:100], [0, 1, 2])
    save(model, tmp_path / "model")
    np.testing.assert_array_equal(
        load(tmp_path / "model").partial_fit(X, Y).coef_, model.partial_fit(X, Y).coef_
    )


def test_a_function_among_the_parameters_is_left_out_with_a_warning(tmp_path):
    model = LogisticRegressionCV(Cs=2, scoring=lambda model, X, y: model.score(X, y)).fit(X, Y)
    with pytest.warns(UserWarning, match="'scoring' will be the default"):
        save(model, tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").scores_, model.scores_)


def test_a_file_of_version_1_opens():
    model = load(Path(__file__).parent / "data" / "version-1.logitfit")
    frame = pd.DataFrame({"dose": X8[:, 0]})
    assert (model.C, model.class_weight) == (np.inf, {"no": 1, "yes": 1})
    np.testing.assert_allclose(model.predict_proba(frame)[[0, -1], 1], [0.25, 0.75])
    assert model.gap_ == np.inf  # the file holds no bound
    assert model.partial_fit(frame, ["no", "yes"] * 4).classes_.tolist() == ["no", "yes"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    file, model = tmp_path / "model", LogisticRegression().fit(X, Y)
    file.write_text("old")
    with pytest.raises(NotFittedError):
        save(LogisticRegression(), file)
    with pytest.raises(FileNotFoundError, match=r"missing.model"):
        save(model, tmp_path / "missing" / "model")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(model, file)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_text() == "old"


def archive(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def test_files_that_cannot_be_read(tmp_path):
    file = tmp_path / "model"
    save(LogisticRegression().fit(X, Y), file)
    good = file.read_bytes()
    flipped = good.replace(load(file).coef_.tobytes()[:8], bytes(8))
    for content in (
        b"",
        b"a,b\n",
        good[:-30],
        good[:100],
        flipped,
        archive(x=X),
        archive(header=np.array([{}])),
    ):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="not a logitfit model, or is truncated or damaged"):
            load(file)
    header = json.dumps({"format": "logitfit-model", "version": 2}).encode()
    file.write_bytes(archive(header=np.frombuffer(header, np.uint8)))
    with pytest.raises(ValueError, match="newer logitfit"):
        load(file)
