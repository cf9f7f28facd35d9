"""Timing, peak memory and reports, shared by the benchmarks."""

import argparse
import functools
import gc
import json
import os
import platform
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import psutil

Row = dict[str, Any]
ROOT = Path(__file__).parents[1]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parent / "results", help="folder for results"
    )
    return parser


def environment() -> Row:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    versions = {"python": platform.python_version()}
    for name in (
        "jaxrkhs",
        "jax",
        "optax",
        "numpy",
        "scikit-learn",
        "scikit-learn-intelex",
        "torch",
        "pykeops",
    ):
        for found in metadata.distributions(name=name):
            versions[name] = found.version
    device = jax.devices()[0]
    return {
        "device": f"{device.platform} ({device.device_kind})",
        "cpu": cpu,
        "cores": os.cpu_count(),
    } | versions


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    """A folder that holds the package as it was at that commit."""
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/package.zip"
        subprocess.check_call(["git", "archive", "--output", archive, commit, "jaxrkhs"], cwd=ROOT)
        shutil.unpack_archive(archive, folder)
        yield Path(folder)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


class Compilation:
    """Adds up the time that JAX spends tracing, lowering and compiling."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._record)

    def _record(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile"):
            self._spans.append((start_time, end_time))

    def take(self) -> float:
        """The seconds since the last call. Nested spans count once."""
        total, reached = 0.0, 0.0
        for start, end in sorted(self._spans):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        self._spans.clear()
        return total


class PeakMemory:
    """The most memory in use during a `with` block, over what was in use before it, sampled each 2 ms.

    `read` gives the bytes in use. The default is the resident memory of this process.
    """

    def __init__(self, read: Callable[[], int] | None = None) -> None:
        process = psutil.Process()
        self._read = read or (lambda: process.memory_info().rss)
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def _watch(self) -> None:
        while not self._stop.wait(0.002):
            self._peak = max(self._peak, self._read())

    def __enter__(self) -> "PeakMemory":
        gc.collect()
        self._before = self._peak = self._read()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.megabytes = (max(self._peak, self._read()) - self._before) / 1e6


def jax_memory() -> Callable[[], int] | None:
    """A reader for `PeakMemory` if JAX runs on an accelerator."""
    device = jax.devices()[0]
    return (lambda: device.memory_stats()["bytes_in_use"]) if device.memory_stats() else None


@functools.cache
def bandwidth() -> float:
    """The most bytes a second that JAX reads from the device's memory, in a product with a stored matrix."""
    matrix, vector = jax.numpy.ones((12288, 12288), "float32"), jax.numpy.ones(12288, "float32")
    read = jax.jit(lambda K, v: jax.lax.fori_loop(0, 10, lambda _, v: K @ v / len(v), v))
    return 10 * matrix.nbytes / min(timed(lambda: read(matrix, vector))[0] for _ in range(4))


def print_table(rows: list[Row]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    show = lambda v: (
        ""
        if v is None
        else f"{v:.0f}"
        if isinstance(v, float) and v >= 1000
        else f"{v:.3g}"
        if isinstance(v, float)
        else str(v)
    )
    cells = [names, *([show(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")


def report(
    name: str, rows: list[Row], folder: Path, group: Callable[[Row], str], value: str = "run_s"
) -> None:
    """Print the table, and write it as JSON and as a bar chart with one group of bars for each `group`."""
    from matplotlib.figure import Figure

    found = environment()
    print("\n" + ", ".join(f"{key} {item}" for key, item in found.items()) + "\n")
    print_table(rows)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps({"environment": found, "results": rows}, indent=1))

    groups = list(dict.fromkeys(map(group, rows)))
    methods = list(dict.fromkeys(row["method"] for row in rows))
    figure = Figure(figsize=(9, 1.5 + 0.14 * len(rows) + 0.15 * len(groups)), layout="constrained")
    axes = figure.subplots()
    place = {id(row): i + groups.index(group(row)) for i, row in enumerate(rows)}
    for method in methods:
        own = [row for row in rows if row["method"] == method]
        axes.barh([place[id(row)] for row in own], [row[value] for row in own], label=method)
    members = [[place[id(row)] for row in rows if group(row) == label] for label in groups]
    axes.set_yticks([sum(places) / len(places) for places in members], groups)
    scale = "log" if any(row[value] > 0 for row in rows) else "linear"
    axes.set(xscale=scale, xlabel=value, title=f"{found['device']}, {found['cpu']}, {found['cores']} cores")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=min(len(methods), 5))
    figure.savefig(folder / f"{name}.png", dpi=120)
    print(f"\nWrote {name}.json and {name}.png to {folder}")
