"""CI runs a part of each long sweep, and `make test-thorough`, which sets THOROUGH, all of it.

Every test runs either way. What CI leaves out is further seeds, sizes and combinations of parameters.
"""

import os
from collections import defaultdict

import pytest

IS_THOROUGH = bool(os.environ.get("THOROUGH"))

# Each case runs on one database, and the test on both. It is for cases that make the same queries.
databases_in_turn = pytest.mark.in_turn("new_database_url")


def sized(usual, *, thorough):
    return thorough if IS_THOROUGH else usual


def only_on(database):
    """For a test whose queries, if it has any, other tests make on both databases."""
    return pytest.mark.only_with("new_database_url", database)


def pytest_collection_modifyitems(config, items):
    if not IS_THOROUGH and (left_out := {*_with_other_values(items), *_out_of_turn(items)}):
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _with_other_values(items):
    for item in items:
        for name, value in (mark.args for mark in item.iter_markers("only_with")):
            if item.callspec.params[name] != value:
                yield item


def _out_of_turn(items):
    """A case is a choice of the other parameters. The first gets the first value, and so on around."""
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        if mark := item.get_closest_marker("in_turn"):
            others = dict(item.callspec.params)
            if mark.kwargs.get("among", "") in (value := str(others.pop(*mark.args))):
                tests[item.function][repr(others)][value] = item
    for cases in tests.values():
        for turn, by_value in enumerate(cases.values()):
            values = sorted(by_value)
            yield from (by_value[value] for value in values if value != values[turn % len(values)])
