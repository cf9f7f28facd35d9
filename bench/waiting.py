"""Time what a notebook user waits for. Each turn is a new process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from .harness import ROOT, Row, arguments, checked_out, report


def turn(script: str, package: Path, n: int, steps: int, cache: str | None = None) -> list[Row]:
    """The steps of a script in `bench`, with the jaxrkhs that lies in the folder `package`."""
    settings = {"PYTHONPATH": str(package), "JAX_ENABLE_COMPILATION_CACHE": str(bool(cache))}
    if cache:
        settings |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-P", str(ROOT / f"bench/{script}.py"), str(n), str(steps)]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    return list(map(json.loads, output.splitlines()))


def medians(method: str, turns: list[list[Row]]) -> list[Row]:
    return [
        {"step": own[0]["step"], "method": method, "value": own[0].get("value")}
        | {"run_s": statistics.median(row["seconds"] for row in own)}
        for own in zip(*turns, strict=True)
    ]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--before", help="a commit to compare with")
    parser.add_argument("--script", choices=["notebook", "lambdas"], default="notebook")
    parser.add_argument("--n", type=int, default=330)
    parser.add_argument("--steps", type=int, default=8, help="take only this many")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args(argv)
    run = partial(turn, args.script, n=args.n, steps=args.steps)
    with checked_out(args.before) if args.before else nullcontext() as old:
        packages = {"jaxrkhs": ROOT} | ({args.before: old} if old else {})
        # Taking turns spreads the machine's drift over both.
        turns = [[run(each) for each in packages.values()] for _ in range(args.repeats)]
    with tempfile.TemporaryDirectory() as cache:
        cached = [run(ROOT, steps=1, cache=cache) for _ in range(args.repeats + 1)][1:]
    rows = medians("jaxrkhs, cache on disk", cached)
    for ours, *others in zip(*map(medians, packages, map(list, zip(*turns, strict=True))), strict=True):
        rows += [ours, *(other | {"vs_ours": other["run_s"] / ours["run_s"]} for other in others)]
    report("waiting", rows, args.out, lambda row: row["step"])


if __name__ == "__main__":
    main()
