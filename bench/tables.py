"""Race the estimators that need no argument against boosted trees, a forest and a tuned SVM, on CSV files.

The last column is the target: a number, or else a class. Each fit runs in a new process.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import parallel_config
from scipy.stats import gmean
from sklearn import ensemble, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from jaxrkhs.sklearn import AutoKernelClassifier, AutoKernelRegressor

from . import datasets
from .harness import Row, arguments, report

OURS, NOISY, BOOSTED = "jaxrkhs", "jaxrkhs, with noise", "HistGradientBoosting"
METHODS = [BOOSTED, OURS, NOISY, "tuned SVM", "random forest"]
NOISE = [f"noise {j}" for j in range(5)]


def model_for(method: str, X: pd.DataFrame, classes: bool) -> Any:
    if method in (OURS, NOISY):
        return (AutoKernelClassifier if classes else AutoKernelRegressor)(progress=False)
    text = list(X.select_dtypes(exclude=["number", "bool"]))
    if method == BOOSTED:
        codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=255)
        trees = ensemble.HistGradientBoostingClassifier if classes else ensemble.HistGradientBoostingRegressor
        return make_pipeline(
            make_column_transformer((codes, text), remainder="passthrough"),
            trees(categorical_features=list(range(len(text))) or None, random_state=0),
        )
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), text),
        remainder=make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler()),
    )
    if method == "random forest":
        forest = ensemble.RandomForestClassifier if classes else ensemble.RandomForestRegressor
        return make_pipeline(encode, forest(500, n_jobs=-1, random_state=0))
    grid = {"C": np.logspace(-1, 2, 4), "gamma": np.logspace(-3, -0.5, 6)}
    search = GridSearchCV(svm.SVC() if classes else svm.SVR(), grid, n_jobs=-1)
    if not classes:
        return make_pipeline(encode, TransformedTargetRegressor(search, transformer=StandardScaler()))
    return make_pipeline(encode, CalibratedClassifierCV(search, cv=3, ensemble=False))


def invented(n: int) -> pd.DataFrame:
    """Friedman's first function, and the effect of a category, among 16 numbers and 4 columns of text."""
    rng = np.random.default_rng(0)
    x, codes = rng.random((16, n)), rng.integers(0, 8, (4, n))
    y = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4] * (codes[0] % 2)
    table = {f"x{j}": np.where(rng.random(n) < 0.01, np.nan, own) for j, own in enumerate(x)}
    table |= {f"c{j}": np.array(list("abcdefgh"))[own] for j, own in enumerate(codes)}
    return pd.DataFrame(table | {"y": y + np.sin(codes[1]) + rng.normal(size=n)})


def run(source: Path | tuple[int, bool], method: str, seed: int, launched: float) -> Row:
    """`source` is a file; or the training rows of an invented table, and whether its target is a class."""
    if isinstance(source, Path):
        name, table = source.stem, pd.read_csv(source)
        n = min(1500, 2 * len(table) // 3)
    else:
        (n, labelled), table = source, invented(source[0] + 10_000)
        name, table["y"] = (
            f"{n} rows, {'classes' if labelled else 'numbers'}",
            (pd.qcut(table["y"], 3, ["low", "middle", "high"]).astype(str) if labelled else table["y"]),
        )
    X, y = table.iloc[:, :-1].copy(), table.iloc[:, -1]
    if method == NOISY:
        X[NOISE] = np.random.default_rng(seed).normal(size=(len(X), len(NOISE)))
    classes = y.dtype.kind not in "iuf"
    with parallel_config("threading"):  # Idle worker processes would keep this one from ending.
        model = model_for(method, X, classes).fit(X[:n], y[:n])
    X, y = X[n:], y[n:].to_numpy()
    truth = y[:, None] == model.classes_ if classes else y
    misses = (model.predict_proba(X) if classes else model.predict(X)) - truth
    row = {"table": name, "method": method, "error": float(np.sqrt(np.sum(misses**2) / len(y)))}
    if method in (OURS, NOISY):
        bars = model.predict_set(X) if classes else model.predict_interval(X)
        covered = (bars & truth).any(1) if classes else (bars[:, 0] <= y) & (y <= bars[:, 1])
        row["coverage"] = float(covered.mean())
        row["width"] = float(np.mean(bars.sum(1) if classes else np.ptp(bars, 1)))
    if method == NOISY:
        relevance = model.relevance_
        row["noise_share"] = float(relevance[-len(NOISE) :].sum())
        row["columns_below_noise"] = int(np.sum(relevance[: -len(NOISE)] < relevance[-len(NOISE) :].max()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return row | {"run_s": time.time() - launched, "peak_MB": peak}


def race(source: Path | tuple[int, bool], methods: list[str], seed: int) -> list[Row]:
    rows = []
    for method in methods:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(run, source, method, seed, time.time()).result())
        rows[-1]["ratio"] = rows[-1]["error"] / rows[0]["error"]
        print(rows[-1], flush=True)
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="by default, those in tables/ of JAXRKHS_DATA")
    parser.add_argument("--methods", nargs="+", choices=METHODS[1:], default=METHODS[1:])
    parser.add_argument("--seed", type=int, default=0, help="of the columns of noise")
    parser.add_argument("--large", type=int, metavar="ROWS", help="invent two tables of 20 columns instead")
    options = parser.parse_args(argv)
    if options.large:
        sources, methods = [(options.large, labelled) for labelled in (False, True)], [BOOSTED, OURS]
    else:
        sources, methods = (
            options.files or sorted(datasets.FOLDER.glob("tables/*.csv")),
            [BOOSTED, *options.methods],
        )
    if not sources:
        parser.error(f"no tables in {datasets.FOLDER}. Name some CSV files, or set JAXRKHS_DATA.")
    rows = [row for source in sources for row in race(source, methods, options.seed)]
    report("tables", rows, options.out, lambda row: row["table"], "ratio")
    for method in methods[1:]:
        ratios = [row["ratio"] for row in rows if row["method"] == method]
        print(
            f"{method}: error over {BOOSTED}'s: geometric mean {gmean(ratios):.3f}, worst {max(ratios):.3f}"
        )


if __name__ == "__main__":
    main()
