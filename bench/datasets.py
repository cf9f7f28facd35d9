"""Public data sets, read from a folder outside the repository."""

import argparse
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FOLDER = Path(os.environ.get("JAXRKHS_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def require(parser: argparse.ArgumentParser) -> None:
    if not FOLDER.is_dir():
        parser.error(f"no data in {FOLDER}. Set JAXRKHS_DATA; docs/benchmarks.md gives the format.")


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def load(name: str, n: int | None = None) -> Split:
    """A seeded choice of n training rows, and all test rows, standardised unless the features are binary."""
    with np.load(FOLDER / f"{name}.npz") as file:
        X, y = file["X"], file["y"]
        test = file["is_test"].astype(bool) if "is_test" in file else file.get("fold", np.ones(len(X))) == 0
    train = np.random.default_rng(0).permutation(np.flatnonzero(~test))[:n]
    if not np.isin(X, (0, 1)).all():
        X = (X - X[train].mean(0)) / X[train].std(0)
    return Split(X[train], y[train], X[test], y[test])


def mutag() -> tuple[list[dict[str, Any]], np.ndarray]:
    """188 molecules as graphs, and labels ±1."""
    graphs = json.loads((FOLDER / "mutag.json").read_text())["graphs"]
    return graphs, np.array([graph["y"] for graph in graphs])


def splice() -> tuple[np.ndarray, np.ndarray]:
    """3,190 DNA strings, and their classes 0, 1 and 2."""
    names, strings = np.loadtxt(FOLDER / "splice.tsv", str, delimiter="\t", skiprows=1).T
    return strings, np.unique(names, return_inverse=True)[1]
