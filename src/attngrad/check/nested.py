"""Dicts, lists and tuples inside one another. A leaf is named by its path, as in "params.layers.0.weight"."""

from collections.abc import Container, Mapping
from typing import Any


def leaves(tree: Any, path: str = "", whole: Container[str] = ()) -> dict[str, Any]:
    """Every leaf by its path. What lies at a path in `whole` is not taken apart."""
    children = None if path in whole else _children(tree, path)
    if children is None:
        return {path: tree}
    return {name: leaf for where, child in children.items() for name, leaf in leaves(child, where, whole).items()}


def replaced(tree: Any, values: Mapping[str, Any], path: str = "") -> Any:
    """The tree with new values at some paths. A container that holds none of those paths is kept as it is."""
    if path in values:
        return values[path]
    children = _children(tree, path) or {}
    items = [replaced(child, values, where) for where, child in children.items()]
    if all(item is child for item, child in zip(items, children.values(), strict=True)):
        return tree
    if isinstance(tree, Mapping):
        return dict(zip(tree, items, strict=True))
    if hasattr(tree, "_make"):  # a named tuple
        return tree._make(items)
    return items if isinstance(tree, list) else tuple(items)


def _children(tree: Any, path: str) -> dict[str, Any] | None:
    if not isinstance(tree, Mapping | list | tuple):
        return None
    pairs = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {f"{path}.{key}" if path else str(key): child for key, child in pairs}
