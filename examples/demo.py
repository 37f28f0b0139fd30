"""Trains on two small data sets beside scikit-learn, and saves the loss curves as a picture."""

import sys
import time

from matplotlib.figure import Figure
from sklearn import datasets, linear_model
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from logitfit import LogisticRegression, metrics, plot

DATA = {
    "breast cancer": datasets.load_breast_cancer(return_X_y=True),
    "make_classification": datasets.make_classification(1000, n_features=4, random_state=0),
}


def contenders():
    return {
        "logitfit": LogisticRegression(standardize=True),
        "logitfit, gradient descent": LogisticRegression(
            standardize=True, solver="gd", tol=1e-3, max_iter=10_000
        ),
        "scikit-learn": make_pipeline(StandardScaler(), linear_model.LogisticRegression()),
    }


def main(picture="loss_curve.png"):
    figure = Figure(figsize=(10, 4), layout="constrained")
    for ax, (title, data) in zip(figure.subplots(1, 2), DATA.items(), strict=True):
        X_train, X_test, y_train, y_test = train_test_split(*data, random_state=0)
        print(f"\n{title:28}{'accuracy':>10}{'F1':>8}{'fit':>11}")
        for name, model in contenders().items():
            model.fit(X_train, y_train)  # the first fit also pays for loading libraries
            start = time.perf_counter()
            model.fit(X_train, y_train)
            milliseconds = 1000 * (time.perf_counter() - start)
            predicted = model.predict(X_test)
            accuracy, f1 = (
                metrics.accuracy_score(y_test, predicted),
                metrics.f1_score(y_test, predicted),
            )
            print(f"{name:28}{accuracy:10.3f}{f1:8.3f}{milliseconds:8.1f} ms")
            if isinstance(model, LogisticRegression):
                plot.loss_curve(model, ax).lines[-1].set_label(name)
        ax.set(title=title, xscale="log")
        ax.legend()
    figure.savefig(picture, dpi=110)
    print(f"\nThe loss curves are in {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
