"""Each plot shows the numbers that it should."""

import numpy as np
import pandas as pd
import pytest

from logitfit import LogisticRegression, LogisticRegressionCV, plot, regularization_path, summarize
from tests.reference import make

plt = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def drawn():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_loss_curve():
    model, ax = LogisticRegression(solver="gd").fit(*make(100, 2)), plt.subplots()[1]
    assert plot.loss_curve(model, ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), model.loss_curve_)


@pytest.mark.parametrize("classes", [2, 3])
def test_coefficient_path(classes):
    X, y = make(300, 14, classes)
    path = regularization_path(pd.DataFrame(X).add_prefix("_$a^^$"), y, Cs=10)
    ax = plot.coefficient_path(path)
    assert len(ax.lines) == len(ax.get_legend().texts) == 10
    assert abs(ax.lines[0].get_ydata()).max() == abs(path.coefs).max()
    assert len(ax.lines) + len(ax.collections[0].get_segments()) == path.coefs.any(axis=0).sum()


def test_cv_curve():
    model = LogisticRegressionCV(Cs=4, l1_ratios=(0, 1)).fit(*make(100, 3))
    ax = plot.cv_curve(model)
    np.testing.assert_allclose(
        ax.containers[1].lines[0].get_ydata().astype(float), model.scores_[:, 1].mean(axis=0)
    )
    assert ax.lines[-1].get_xdata()[0] == model.C_


@pytest.mark.parametrize("classes", [2, 3])
def test_odds_ratios(classes):
    X, y = make(300, 2, classes)
    summary = summarize(LogisticRegression(penalty=None).fit(X, y), X, y)
    ax = plot.odds_ratios(summary)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x0", "x1"]
    ends = np.array(ax.containers[-1].lines[2][0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, np.exp(summary.conf_int).reshape(-1, 3, 2)[-1, 1:])
