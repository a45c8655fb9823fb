"""The `own_network` marker: a test runs, with all its fixtures, in a pytest that has only loopback.

Marked tests of one xdist group that follow each other share that pytest, and so their wider fixtures.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

import pytest

from harness.network import can_have_own_network, in_own_network, is_in_own_network

_LINE = "OWN_NETWORK_LINE"  # the descriptor on which the inner pytest takes its orders
_HANDED_ON = ("require_programs", "tbstyle", "showlocals", "runxfail")
_inner = pytest.StashKey["_InnerPytest"]()


def _name(item):
    """Not the node id, to which xdist adds a group."""
    return item and "::".join(item.listnames())


def _share_a_pytest(first, second):
    groups = [[mark.args for mark in one.iter_markers("xdist_group")] for one in (first, second)]
    return second.get_closest_marker("own_network") and groups[0] == groups[1]


def _send(line, message):
    line.write(json.dumps(message, default=str) + "\n")
    line.flush()


class _InnerPytest:
    def __init__(self, item):
        self._config = config = item.config
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        folder = config._tmp_path_factory.mktemp("net")
        files = sorted({str(one.path) for one in item.session.items if _share_a_pytest(item, one)})
        command = [sys.executable, "-m", "pytest", *files, f"--basetemp={folder}"]
        command += ["-p", "no:cacheprovider", f"--rootdir={config.rootpath}"]
        if (seconds := config.getoption("timeout")) is not None:
            command.append(f"--timeout={seconds}")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                in_own_network(command),
                cwd=config.invocation_params.dir,
                env=os.environ | {_LINE: str(theirs.fileno()), "PYTEST_ADDOPTS": ""},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )
            self._line = ours.makefile("rw")
        _send(self._line, {name: config.getoption(name, None) for name in _HANDED_ON})

    def run(self, item, following):
        """The test's reports, or None if the process ended instead."""
        try:
            _send(self._line, [_name(item), _name(following)])
            answer = json.loads(self._line.readline())
        except (OSError, ValueError):
            return None
        config = self._config
        reports = [config.hook.pytest_report_from_serializable(config=config, data=data) for data in answer]
        for report in reports:
            report.nodeid, report.location = item.nodeid, item.location
            if isinstance(report.longrepr, list):  # where and why it was skipped
                report.longrepr = tuple(report.longrepr)
        return reports

    def close(self):
        """Lets it tear its fixtures down. Returns how it ended."""
        with contextlib.suppress(OSError):
            self._line.close()
        status = self._process.wait()
        with self._output:
            self._output.seek(0)
            return f"The pytest in the namespace ended with status {status}:\n{self._output.read()}"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not item.get_closest_marker("own_network") or is_in_own_network() or not can_have_own_network():
        return None
    stash = item.config.stash
    item.ihook.pytest_timeout_cancel_timer(item=item)  # the inner pytest keeps the time
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    if _inner not in stash:
        stash[_inner] = _InnerPytest(item)
    goes_on = nextitem and _share_a_pytest(item, nextitem)
    reports = stash[_inner].run(item, nextitem if goes_on else None)
    if not reports or not goes_on:
        ending = _close(stash)
        reports = reports or [pytest.TestReport(item.nodeid, item.location, {}, "failed", ending, "call")]
    # What earlier tests set up in this process must go, if the next one has no use for it.
    teardown = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(nextitem), "teardown"
    )
    if teardown.excinfo:
        reports.append(pytest.TestReport.from_item_and_call(item, teardown))
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _close(stash):
    inner = stash[_inner]
    del stash[_inner]
    return inner.close()


def pytest_sessionfinish(session):
    if _inner in session.config.stash:  # the run was cut short
        _close(session.config.stash)


class _Recorder:
    def __init__(self, config):
        self._config = config
        self.reports = []

    def pytest_runtest_logreport(self, report):
        self.reports.append(
            self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """In the inner pytest: runs the tests that it is told to."""
    if _LINE not in os.environ:
        return None
    config, recorder = session.config, _Recorder(session.config)
    config.pluginmanager.register(recorder)
    items = {_name(item): item for item in session.items}
    with socket.socket(fileno=int(os.environ.pop(_LINE))) as outer:
        outer.set_inheritable(False)
        orders, answers = outer.makefile("r"), outer.makefile("w")
        vars(config.option).update(json.loads(orders.readline()))
        for order in orders:
            name, following = json.loads(order)
            config.hook.pytest_runtest_protocol(item=items[name], nextitem=items.get(following))
            _send(answers, recorder.reports)
            recorder.reports.clear()
    return True
