"""YAML, JSON and TOML parsers that refuse a key given twice, and any small text that would take long to parse."""

import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from typing import Any

import yaml

LARGEST_FILE = 2**20

_NODE_SIZE = 32  # what a YAML value counts for beside its text, as a node takes far longer to parse than a character
_LONGEST_NUMBER = 100
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


class _Loader(yaml.SafeLoader):
    """Counts each alias at the size of what it stands for, since a few nested ones can stand for billions of values."""

    def __init__(self, text: str) -> None:
        super().__init__(io.StringIO(text))  # for a stream, an error gives its line and quotes nothing
        self._total = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        before, is_alias = self._total, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:
            self._total += self._sizes.get(node, LARGEST_FILE)  # an anchor that has no size yet contains this alias
        else:
            self._total += _NODE_SIZE + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._total - before
        if self._total > LARGEST_FILE:
            raise ValueError("it holds too many values, with its aliases written out")
        if node.tag.endswith((":int", ":float")) and len(node.value) > _LONGEST_NUMBER:  # base 60 takes quadratic time
            raise ValueError(f"the number on line {node.start_mark.line + 1} is too long")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The parsers would let the last of two values win in silence. Hyphens and underscores spell the same key."""
    for name, count in Counter(name.replace("-", "_") for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name} is given twice")
    return dict(pairs)


def _toml(text: str) -> dict[str, Any]:
    if _LONG_DOTTED_KEY.search(text):  # it takes quadratic time and memory
        raise ValueError("it holds a dotted key of over 32 parts")
    return tomllib.loads(text)


BY_SUFFIX: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys((".yaml", ".yml"), lambda text: _Loader(text).get_single_data()),
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
    ".toml": _toml,
}
