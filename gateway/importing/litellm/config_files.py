"""Reads a config.yaml, and the files that it includes."""

import os
import re
from collections import deque
from pathlib import Path

import yaml

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.importing.litellm.values import Fields, converted, read_text

_MOST_BYTES = 2**21
_MOST_VALUES = 200_000  # with every alias written out
_MOST_FILES = 100
_QUOTED = re.compile(r"""(?<!\S)(?:'(?![^']{1,2}'(?!\S))|")""")  # anything longer than a character


def read_config_files(root: Path) -> Fields:
    """As in LiteLLM, an included file adds to a list, and replaces any other section whole."""
    merged: Fields = {}
    waiting, seen = deque([root]), {root.resolve()}
    while waiting:
        sections = converted(_load(path := waiting.popleft()), Fields, str(path))
        for name in converted(sections.pop("include", []), list[str], f"{path}: include"):
            if not name.isprintable() or len(seen) >= _MOST_FILES:
                raise InvalidInputError(f"{path}: include takes the names of up to {_MOST_FILES} files")
            included = path.parent / name if os.access(path.parent / name, os.F_OK) else root.parent / name
            if included.resolve() not in seen:
                seen.add(included.resolve())
                waiting.append(included)
        for name, section in sections.items():
            are_lists = isinstance(section, list) and isinstance(merged.get(name), list)
            merged[name] = merged[name] + section if are_lists else section
    return merged


def _load(path: Path) -> object:
    text = read_text(path, _MOST_BYTES)
    try:
        loader = yaml.SafeLoader(text)
        if (document := loader.get_single_node()) is None:
            return {}
        if _size(document, {}) > _MOST_VALUES:
            raise InvalidInputError(f"{path} has over {_MOST_VALUES:,} values, with its aliases written out")
        return loader.construct_document(document)
    except yaml.MarkedYAMLError as error:  # its text quotes the line, which may hold a key
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _QUOTED.split(error.problem or "")[0].strip(" ,")
        raise InvalidInputError(f"{path}{place}: this is not valid YAML: {problem}") from None
    except RecursionError:
        raise InvalidInputError(f"{path} is nested too deeply, or an alias contains itself") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError):  # the safe loader raises them all
        raise InvalidInputError(f"{path} has a character or a value that YAML does not allow") from None


def _size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [one for pair in node.value for one in pair] if is_mapping else node.value
        known[node] = 1 + sum(_size(one, known) for one in children)
    return known[node]
