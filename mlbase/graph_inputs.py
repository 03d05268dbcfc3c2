"""PyTorch Geometric's `Data` objects, opened so that their tensors show like any other input's."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import MappingKey, register_pytree_node

from mlbase.errors import InputError

Key = tuple[str, ...]
"""An attribute's name, after its node or edge type if the graph is heterogeneous."""


def is_graph(value: Any) -> bool:
    """Whoever holds one has imported the library, which is slow to import."""
    library = sys.modules.get("torch_geometric.data")
    return library is not None and isinstance(value, library.Data | library.HeteroData)


@dataclass(frozen=True)
class OpenGraph:
    """The `attributes` of a graph of the class `kind`, or of a `Batch` of such if `batched`."""

    attributes: dict[Key, Any]
    kind: type
    batched: bool

    @classmethod
    def of(cls, graph: Any) -> "OpenGraph":
        from torch_geometric.data import Batch, HeteroData

        stores: dict[Key, Any] = {(): graph.stores[0]}
        if isinstance(graph, HeteroData):
            stores |= {(name,): store for name, store in graph.node_items()}
            stores |= dict(graph.edge_items())
        attributes = {
            (*owner, name): value
            for owner, store in stores.items()
            for name, value in store.items()
            if isinstance(value, Tensor | int | float)
        }
        batched = isinstance(graph, Batch)
        return cls(attributes, type(graph).__bases__[-1] if batched else type(graph), batched)

    @classmethod
    def stock(cls, attributes: dict[Key, Any], batched: bool) -> "OpenGraph":
        """Of the library's own class. A file never names one of the user's."""
        from torch_geometric.data import Data, HeteroData

        return cls(attributes, HeteroData if max(map(len, attributes)) > 1 else Data, batched)

    @property
    def labels(self) -> Any:
        """`y`, unless masks split it: then some of it is for testing."""
        is_split = any(key[-1].endswith("_mask") for key in self.attributes)
        return None if is_split else self.attributes.get(("y",))

    def only(self, keys: Collection[Key]) -> "OpenGraph":
        if missing := [key for key in keys if key not in self.attributes]:
            raise InputError(f"A graph lacks '{'.'.join(missing[0])}', which the network reads.")
        return replace(self, attributes={key: self.attributes[key] for key in keys})

    def closed(self) -> Any:
        from torch_geometric.data import Batch, Data, HeteroData

        if self.batched:
            graph = Batch(_base_cls=self.kind)
        else:
            # A subclass may need arguments.
            graph = object.__new__(self.kind)
            (HeteroData if issubclass(self.kind, HeteroData) else Data).__init__(graph)
        for (*owner, name), value in self.attributes.items():
            store = graph[owner[0] if len(owner) == 1 else tuple(owner)] if owner else graph
            setattr(store, name, value)
        return graph


def _context(graph: OpenGraph) -> tuple[Any, ...]:
    return tuple(graph.attributes), graph.kind, graph.batched


register_pytree_node(
    OpenGraph,
    lambda graph: (list(graph.attributes.values()), _context(graph)),
    lambda values, context: OpenGraph(dict(zip(context[0], values, strict=True)), *context[1:]),
    flatten_with_keys_fn=lambda graph: (
        [(MappingKey(".".join(key)), value) for key, value in graph.attributes.items()],
        _context(graph),
    ),
)
