"""How xdist shares tests out: those with one server or file stay together, and the longest go first."""

from functools import partial

import pytest

# Any of these would leave the other cores idle if it began near the end.
_LONGEST_FILES = (
    "test_on_ray.py",
    "test_real_models.py",
    "test_demo.py",
    "test_fuzzing.py",
    "test_attention.py",
    "test_triton.py",
    "test_faults.py",
    "test_lifecycle.py",
    "test_tensor_parallelism.py",
    "test_telemetry.py",
    "test_tune.py",
    "test_model_journey.py",
    "test_engines.py",
    "test_packaging.py",
    "test_self_service_journey.py",
    "test_journeys.py",
    "test_roles.py",
    "test_rules.py",
    "test_stripe.py",
    "test_published_tokenizers.py",
)
_SHARED_SERVERS = ("server", "gateway", "_mocks", "_seeing", "self_service")
_running = []  # what stops each


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    items.sort(key=lambda item: item.path.name not in _LONGEST_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.scope == "session" and fixturedef.argname in _SHARED_SERVERS:
        _running.append(partial(fixturedef.finish, request))
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stops a shared server after its group. Idle, each would take 3% of a core until the run ends."""
    yield
    if hasattr(item.config, "workerinput") and nextitem and _group_of(nextitem) != _group_of(item):
        while _running:
            _running.pop()()


def _group_of(item):
    folders = item.path.relative_to(item.config.rootpath).parts[1:]
    database = item.callspec.params.get("new_database_url") if hasattr(item, "callspec") else None
    if item.get_closest_marker("own_network"):
        return "ray" if "pools" in folders else "own-network"  # each group starts a pytest of its own
    if "gateway" in item.fixturenames and "dialects" in folders:
        return "dialects"
    if "gateway" in item.fixturenames and "retrieval" in folders:
        return "retrieval"
    if "self_service" in item.fixturenames:
        return "self-service"
    if "_mocks" in item.fixturenames:
        return "upstream-kinds"
    if "_seeing" in item.fixturenames:
        return "images"
    if database and "server" in item.fixturenames:
        return f"{folders[0]}-{database}"
    return "-".join(folders)
