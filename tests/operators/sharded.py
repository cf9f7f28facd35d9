"""Programs that need their own JAX runtime. `test_mesh.py` starts them, and reads their results."""

import contextlib
import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk

N = 47  # No multiple of any number of devices.
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 6)) + 1e9  # float32 cannot hold these.
y, weights = np.sin(X[:, 0] - 1e9) + 0.3 * rng.normal(size=N), rng.exponential(size=N)
pinball = lambda y, f: jnp.maximum(0.9 * (y - f), -0.1 * (y - f))
VARIANTS = {
    "stored": {},
    "streamed": {"memory": 7_000},
    "centres": {"centers": 10},
    "centres-streamed": {"centers": 10, "memory": 10_600},
    "not-convex": {"loss": lambda y, f: jnp.log1p((y - f) ** 2)},
    "memmap": {"centers": 10, "memory": 10_600},
}
STREAMING_ON_A_MESH = 5_400  # Bytes, for centres.
TUNINGS = {
    "cv": {"folds": 2},
    "cv-centres": {"folds": 2, "centers": 10, "score": rk.losses.Absolute()},
    "loo": {"criterion": "loo"},
    "evidence-centres": {"criterion": "evidence", "centers": 10},
    "loo-centres-subset": {"criterion": "loo", "centers": 10, "subset": 30},
    "memmap": {"criterion": "loo", "centers": 10, "subset": 30},
    "joint-centres": {"criterion": "joint", "centers": 10},
}


def points(variant, rows, folder):
    if variant != "memmap" or not folder:
        return X[rows]
    np.save(path := f"{folder}/{os.getpid()}.npy", X[rows])
    return np.load(path, mmap_mode="r")


def fit(variant, rows=slice(None), kernel=None, folder=None, **options):
    usual = {"loss": pinball, "penalty": 1e-3, "weights": weights[rows], "intercept": True}
    options = usual | VARIANTS[variant] | options
    if "mesh" in options and "memory" in options and "centers" in options:
        options["memory"] = STREAMING_ON_A_MESH
    return rk.fit(kernel or rk.RBF(2.0), points(variant, rows, folder), y[rows], **options)


def tuning(variant, rows=slice(None), folder=None, **options):
    options |= {"loss": rk.losses.Squared(), "penalty": 1e-2, "intercept": True, "max_steps": 3}
    sol = rk.tune(
        rk.RBF(2.0),
        points(variant, rows, folder),
        y[rows],
        weights=weights[rows],
        **options,
        **TUNINGS[variant],
    )
    return {"tuning": [*sol.tuning.history.tolist(), float(sol.objective), float(sol.lam)]}


def share_of_bytes(variant, mesh):
    """What the compiled fit takes on each device of the mesh, over what it takes on a single one.

    The budget gives both the same plan: a streamed K, and a factor of the usual rank.
    """
    n, centers = (2**20, np.float32(rng.normal(size=(64, 3)))) if variant == "centres" else (2**15, None)

    def held(mesh):
        def gap(X, y, weights):
            options = {"centers": centers, "mesh": mesh, "memory": 150 * n if variant == "centres" else 1e9}
            return rk.fit(rk.RBF(), X, y, loss=pinball, penalty=1e-4, weights=weights, **options).gap

        sharding = mesh and jax.NamedSharding(mesh, jax.P("rows"))
        data = (jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding) for shape in [(n, 3), (n,), (n,)])
        sizes = jax.jit(gap).lower(*data).compile().memory_analysis()
        return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    return held(jax.sharding.Mesh(mesh.devices.ravel(), ("rows",))) / held(None)


def summary(variant, **options):
    """A variant that starts with "within-" runs inside `jax.set_mesh`, if it has a mesh."""
    variant = variant.removeprefix("within-")
    if variant.startswith("tune-"):
        return tuning(variant.removeprefix("tune-"), **options)
    if "gradient-" in variant:
        slope = jax.grad(lambda k: fit(variant.split("gradient-")[1], kernel=k, **options)(X[:3] + 0.5).sum())
        slope = jax.jit(slope) if variant.startswith("compiled-") else slope
        return {"gradient": float(slope(rk.RBF(2.0)).lengthscale)}
    sol = fit(variant, **options)
    if variant == "not-convex":
        return {"objective": float(sol.objective)}
    numbers = {name: float(getattr(sol, name)) for name in ("objective", "gap", "converged")}
    return numbers | {"predictions": sol(X[:5]).tolist()}


def arrangements(mesh):
    """The names of the calls whose results change with a mesh that is set, or that holds the arguments."""
    k, options = rk.RBF(2.0), {"loss": pinball, "penalty": 1e-3, "intercept": True}
    data = tuple(np.float32(each[:44]) for each in (X - 1e9, y, weights))
    sol = rk.fit(k, *data[:2], **options)
    calls = {
        "fit": lambda X, y, w: rk.fit(rk.RBF(2.0), X, y, weights=w, **options)(X),
        "sol": lambda X, y, w: sol(X),
        "gram": lambda X, y, w: rk.gram(k, X),
        "objective": lambda X, y, w: rk.objective(k, X, y, w, loss=pinball, penalty=1e-3),
        "jit": jax.jit(lambda X, y, w: sol(X)),
    }
    expected = {name: call(*data) for name, call in calls.items()}
    changed = []
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        own = jax.sharding.Mesh(mesh.devices, mesh.axis_names, axis_types=(kind, kind))
        spread = jax.device_put(data, jax.NamedSharding(own, jax.P("a")))
        for name, call in calls.items():
            results = [call(*spread)]
            with jax.set_mesh(own):
                results.append(call(*spread))
            # Only a compiled program of the caller's may sum in another order.
            changed += [
                name for each in results if not np.allclose(each, expected[name], 0, 1e-4 * (name == "jit"))
            ]
    return changed


def main(folder, port, process, *variants):
    rows = slice(None)
    if int(port):
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{port}"
        patience = {"heartbeat_timeout_seconds": 10} if "death" in variants else {}
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address, **patience)
        rows = slice(33, None) if int(process) else slice(33)
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    for variant in variants:
        if variant == "refusals":
            result = []
            for options in (
                {"penalty": 1e-3 * (1 + int(process))},
                {"weights": weights[rows][int(process) :]},
            ):
                try:
                    fit("stored", rows, mesh=mesh, **options)
                except ValueError as error:
                    result.append(str(error))
            try:
                tuning("loo", rows, mesh=mesh, subset=[0, 1, 2])
            except ValueError as error:
                result.append(str(error))
        elif variant == "arrangements":
            result = arrangements(mesh)
        elif variant.startswith("bytes-"):
            result = share_of_bytes(variant.removeprefix("bytes-"), mesh)
        elif variant == "death":
            if int(process):  # Part of the way through the fit.
                rk.solvers.loop.advance_bar = lambda *_: os._exit(9)
            result = summary("stored", rows=rows, mesh=mesh)
        else:
            with jax.set_mesh(mesh) if variant.startswith("within-") else contextlib.nullcontext():
                result = summary(variant, rows=rows, mesh=mesh, folder=folder)
        print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
