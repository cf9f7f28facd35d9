"""A kernel on undirected graphs with labelled nodes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...core import Batch
from ...core.checks import as_count
from .bags import Bag, digest
from .padded import as_items

_FORMS = 'a pair (edges, node_labels), a dict with the keys "edges" and "node_labels", or a networkx graph'


class WeisfeilerLehman(Bag):
    """k(G, H) = Σ_h #{(u, v) in G × H: u and v have the same label after h rounds}, for h = 0 … iterations.

    A round replaces each node's label by that label together with the multiset of its neighbours' labels.

    A graph is `(edges, node_labels)`, where node i has `node_labels[i]` and an edge is a pair of node
    numbers; or a dict with those two keys; or a networkx graph, whose nodes keep their labels in the
    attribute `label`. With `label=None` all the nodes of a networkx graph are alike. An edge counts once,
    however often and whichever way round it is listed. Labels and weights of edges are not read.
    """

    iterations: int = eqx.field(static=True)
    label: str | None = eqx.field(static=True)

    def __init__(self, iterations: int, label: str | None = "label") -> None:
        if not isinstance(label, str | None):
            raise TypeError(f"label is {label!r}. Pass the name of a networkx node attribute, or None.")
        self.iterations, self.label = as_count(iterations, "iterations", least=0), label

    def _digests(self, X: Batch) -> Iterator[Iterable[bytes]]:
        if isinstance(X, Mapping) and {"edges", "node_labels"} <= set(X):
            if len(X["edges"]) != len(X["node_labels"]):
                raise ValueError("The points are one graph, but this kernel takes many. Wrap it in a list.")
            X = list(zip(X["edges"], X["node_labels"], strict=True))
        for row, graph in enumerate(as_items(X, "graph")):
            try:
                edges, labels = self._read(graph)
                colours = [digest(b"0" + _spell(label).encode()) for label in labels]
                neighbours = _neighbours(edges, len(colours))
            except (TypeError, ValueError) as error:
                raise type(error)(f"Row {row} of the points is not a valid graph: {error}") from None
            tokens = list(colours)
            for _ in range(self.iterations):
                around = [sorted(colours[j] for j in others) for others in neighbours]
                colours = [digest(b"".join([b"1", own, *around[i]])) for i, own in enumerate(colours)]
                tokens += colours
            yield tokens

    def _read(self, graph: Batch) -> tuple[Any, Any]:
        """The edges and the nodes' labels."""
        if hasattr(graph, "is_directed"):
            return self._read_networkx(graph)
        if isinstance(graph, Mapping) and {"edges", "node_labels"} <= set(graph):
            graph = graph["edges"], graph["node_labels"]
        if not isinstance(graph, tuple | list) or len(graph) != 2:
            raise TypeError(f"it is {graph!r:.60}. Pass a list of graphs, each {_FORMS}.")
        edges, labels = graph
        if isinstance(labels, Mapping | Set) or not np.iterable(labels):
            raise TypeError(f"node_labels is {labels!r:.60}. Pass a list with the label of each node.")
        return edges, np.asarray(labels) if isinstance(labels, jax.Array) else labels

    def _read_networkx(self, graph: Batch) -> tuple[Any, Any]:
        if graph.is_directed() or graph.is_multigraph():
            raise ValueError("it has directed or parallel edges. Convert it with networkx.Graph(graph).")
        nodes = dict(graph.nodes(data=True))
        place = {node: i for i, node in enumerate(nodes)}
        edges = [(place[u], place[v]) for u, v in graph.edges()]
        if self.label is None or not any(nodes.values()):
            return edges, [0] * len(nodes)
        for node, attributes in nodes.items():
            if self.label not in attributes:
                raise ValueError(
                    f"node {node!r} has the attributes {list(attributes)}, and not {self.label!r}. Name the "
                    "one to use with WeisfeilerLehman(iterations, label=...), or pass label=None."
                )
        return edges, [attributes[self.label] for attributes in nodes.values()]


def _spell(label: Any) -> str:
    """The same text for labels that are equal, such as 1, 1.0 and np.int64(1)."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, str):
        return ascii(str.__str__(label))
    if isinstance(label, int) or (isinstance(label, float) and math.isfinite(label)):
        return str(int(label)) if label % 1 == 0 else repr(float(label))
    if isinstance(label, tuple | list):
        return f"({','.join(map(_spell, label))})"
    raise TypeError(f"a node has the label {label!r:.60}. Use strings, finite numbers or tuples of them.")


def _neighbours(edges: Batch, count: int) -> list[set[int]]:
    try:
        pairs = np.asarray(edges if hasattr(edges, "shape") else list(edges))
    except (TypeError, ValueError):
        pairs = np.array(None)
    if pairs.shape == (0,):
        pairs = np.zeros((0, 2))
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iuf":
        raise TypeError(f"its edges are {edges!r:.60}, not pairs of node numbers. Pass {_FORMS}.")
    if (bad := ~np.isin(pairs, np.arange(count)).all(1)).any():
        raise ValueError(
            f"it has the edge {pairs[bad][0].tolist()}, and labels for {count} nodes. Number the nodes "
            "from 0, and give each a label."
        )
    neighbours: list[set[int]] = [set() for _ in range(count)]
    for u, v in pairs.astype(int).tolist():
        neighbours[u].add(v)
        neighbours[v].add(u)
    return neighbours
