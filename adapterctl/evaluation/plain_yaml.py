"""Read a suite's YAML as mappings, lists and text, which its fields then give their types.

YAML's own guesses would make 8 of ``010``, true of a choice named ``yes``, and 90 of ``1:30``.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from adapterctl.errors import InputError

MAX_CHARACTERS = 1_000_000  # As written, and again with each alias spelled out.

_TAG = "tag:yaml.org,2002:"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MARGINS = ("max_drop", "min_gain")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [found for found in tags if found[0] in (_TAG + "null", _TAG + "merge")]
        for first, tags in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: yaml.SafeLoader.yaml_constructors[tag]
        for tag in (None, *(_TAG + kind for kind in ("null", "str", "seq", "map")))
    }


def load(text: str, path: Path) -> tuple[object, yaml.Node | None]:
    """Its value, and its nodes, which know their lines."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, None
        _checked_size(root, {})
        return loader.construct_document(root), root
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or has an alias of itself.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else path
        reason = getattr(error, "problem", error)
        raise InputError(f"{where} is not valid YAML: {reason}.") from error


def _checked_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """Its size with aliases spelled out. A few lines of them can stand for billions."""
    if node in known:
        return known[node]
    if isinstance(node, yaml.ScalarNode):
        if found := _NOT_TEXT.search(node.value):
            raise _fault(node, f"{found[0]!a} is not text")
        size = len(node.value)
    elif isinstance(node, yaml.SequenceNode):
        size = sum(_checked_size(inner, known) for inner in node.value)
    else:
        _check_keys(node)
        size = sum(_checked_size(inner, known) for pair in node.value for inner in pair)
    if size > MAX_CHARACTERS:
        raise _fault(node, f"its aliases stand for more than {MAX_CHARACTERS:,} characters")
    return known.setdefault(node, size + 1)


def _check_keys(mapping: yaml.Node) -> None:
    """PyYAML would let a repeated key, or one with nothing after it, drop a margin."""
    seen = set()
    for key, value in (pair for pair in mapping.value if isinstance(pair[0], yaml.ScalarNode)):
        if key.value in seen:
            raise _fault(key, f"{key.value} is set twice")
        if key.value in _MARGINS and value.value == "":
            raise _fault(key, f"{key.value} has no value")
        seen.add(key.value)


def _fault(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
