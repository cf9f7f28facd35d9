"""Fits on 4 virtual devices, in one process and in two, against the same fits on one device."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.operators import sharded

ROOT = Path(__file__).parents[2]
OTHERS = ["streamed", "centres-streamed", "memmap", "gradient-stored", "gradient-centres"]

TUNINGS = [f"tune-{name}" for name in sharded.TUNINGS]


def launch(folder, processes, variants, command=None):
    """Each process's exit status, results and errors. `command` takes the port and the process's number."""
    command = command or (lambda port, i: ["-m", sharded.__name__, str(folder), str(port), str(i), *variants])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1] if processes > 1 else 0
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(4 // processes)}
    env |= {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    children = []
    try:
        for i in range(processes):
            with (folder / f"{i}.log").open("w") as log:
                children.append(
                    subprocess.Popen(
                        [sys.executable, *command(port, i)], stdout=log, stderr=log, env=env, cwd=folder
                    )
                )
        codes = [child.wait(timeout=500) for child in children]
    finally:
        for child in children:
            child.kill()
    logs = [(folder / f"{i}.log").read_text() for i in range(processes)]
    results = [
        [json.loads(line[7:]) for line in log.splitlines() if line.startswith("RESULT ")] for log in logs
    ]
    return list(zip(codes, results, logs, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "variants"),
    [
        (
            1,
            [
                "within-stored",
                "streamed",
                "not-convex",
                "gradient-stored",
                "compiled-gradient-stored",
                "tune-evidence-centres",
                "arrangements",
            ],
        ),
        pytest.param(2, ["within-centres", "memmap", "tune-cv"], marks=pytest.mark.quick),
        pytest.param(2, ["not-convex", "gradient-centres"], marks=pytest.mark.full),
        pytest.param(1, ["centres", "within-gradient-centres", *OTHERS], marks=pytest.mark.full),
        pytest.param(2, ["stored", *OTHERS], marks=pytest.mark.full),
        pytest.param(1, TUNINGS, marks=pytest.mark.full),
        pytest.param(2, TUNINGS, marks=pytest.mark.full),
    ],
)
def test_a_mesh_agrees_with_one_device(processes, variants, tmp_path):
    outcomes = launch(tmp_path, processes, variants)
    alone = [None if variant == "arrangements" else sharded.summary(variant) for variant in variants]
    for code, results, log in outcomes:
        assert code == 0, log
        for ours, theirs in zip(results, alone, strict=True):
            if theirs is None:
                assert ours == [], "These depend on the caller's mesh."
                continue
            if len(ours) == 1:  # No gap bounds its error.
                assert_allclose(*ours.values(), *theirs.values(), rtol=1e-2)
                continue
            assert ours["converged"]
            assert -theirs["gap"] <= ours["objective"] - theirs["objective"] <= ours["gap"]
            # |f(x) − f*(x)| ≤ √(gap / λ), and the intercept moves about as much.
            reach = sum((each["gap"] / 1e-3) ** 0.5 for each in (ours, theirs))
            assert_allclose(ours["predictions"], theirs["predictions"], atol=reach)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["centres", pytest.param("exact", marks=pytest.mark.full)])
def test_each_of_four_devices_holds_little_over_a_quarter_of_the_bytes(variant, tmp_path):
    ((code, results, log),) = launch(tmp_path, 1, [f"bytes-{variant}"])
    assert code == 0, log
    assert 0.2 < results[0] <= 0.3


@pytest.mark.slow
def test_one_process_failing_ends_the_other_with_an_error(tmp_path):
    (code, (refusals,), log), (other, (theirs,), _) = launch(tmp_path, 2, ["refusals", "death"])
    assert "different arguments" in refusals[0] and "different arguments" in theirs[0]
    assert "Process 1 refused" in refusals[1] and "but weights has 13" in theirs[1]
    assert "cannot list rows" in refusals[2] and "cannot list rows" in theirs[2]
    assert other == 9 and code != 0 and "Error" in log


@pytest.mark.slow
def test_the_script_in_the_manual(tmp_path):
    (script,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/scale.md").read_text(encoding="utf-8"), re.DOTALL
    )
    for rank, X in enumerate(np.split(np.random.default_rng(0).normal(size=(40, 2)), [25])):
        np.save(tmp_path / f"X{rank}.npy", X)
        np.save(tmp_path / f"y{rank}.npy", np.sin(X[:, 0]))
    outcomes = launch(tmp_path, 2, (), lambda port, i: ["-c", script, f"127.0.0.1:{port}", str(i)])
    assert [code for code, _, _ in outcomes] == [0, 0], outcomes
    (objective,) = {re.search(r"^0\.\d+$", log, re.MULTILINE)[0] for _, _, log in outcomes}
    assert float(objective) < 0.05  # f = 0 gives about 0.4.
