"""What one owner can make the others wait for in an engine."""

import socket
import tempfile
import threading
from pathlib import Path

import pytest

from harness.programs import wait_for
from saltgate.engine import SamplingParams
from saltgate.engine.distributed.framing import frame
from saltgate.engine.grammar import matcher
from saltgate.engine.grammar.matcher import GrammarMatcher
from saltgate.engine.messages import Failed, Finished, Generate, SchedulingParams
from saltgate.engine.process.limits import QueueLimits
from saltgate.engine.process.server import EngineServer
from tests.engine.test_grammar import RandomEngine
from tests.support.engines import ScriptedEngine


def request(owner, number, prompt=(1,), grammar=None, **sampling):
    return Generate(
        f"{owner}{number}",
        list(prompt),
        SamplingParams(**sampling),
        b"",
        grammar=grammar,
        scheduling=SchedulingParams(owner),
    )


def test_no_owner_gets_over_two_thirds_of_the_queue_and_each_gets_some():
    limits = QueueLimits()
    entered = [sum(limits.enter(request(f"{owner}/", one)) for one in range(4096)) for owner in range(20)]
    assert entered == [2688, 672, 168, 42] + [16] * 16
    for number in range(4096):
        limits.leave(f"0/{number}")
    assert limits.enter(request("19/", "more"))


def test_long_prompts_take_room_for_each_choice():
    limits, prompt = QueueLimits(), [1] * 8192
    assert sum(limits.enter(request("loud", one, prompt, n=64)) for one in range(99)) == 42
    assert limits.enter(request("quiet", 0, prompt))


def test_a_request_behind_a_flood_is_read_before_the_next_step_and_has_room(tokenizer, monkeypatch):
    monkeypatch.setattr("saltgate.engine.process.sockets._READING_SECONDS", 60)
    monkeypatch.setattr("saltgate.engine.process.sockets._REFILL_SECONDS", 2)
    core, failed = ScriptedEngine(tokenizer, lambda _: 1, blocks=256), []
    flood = [*(request("loud", one, [200] * 500) for one in range(4100)), request("quiet", 0)]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as worker:
        server = EngineServer(core, Path(folder, "0"))
        worker.connect(f"{folder}/0")
        server._exchange()
        monkeypatch.setattr(server, "_flush", lambda _: None)
        deliver = server._deliver
        monkeypatch.setattr(server, "_deliver", lambda events: (failed.extend(events), deliver(events)))
        threading.Thread(target=worker.sendall, args=[b"".join(map(frame, flood))]).start()
        rounds = 0
        while "quiet0" not in core._generations:
            server._exchange()
            rounds += 1
        assert rounds <= 3  # more than one only if a read happens to end with a message
        assert (core.request_count, len(failed), {type(one) for one in failed}) == (2689, 1412, {Failed})
    server._exchange()  # the worker has gone, and its room is free again
    assert server._limits._entered == {}


@pytest.mark.parametrize("slow_step", ["_begin", "_after"], ids=["compiling", "masks"])
def test_one_owners_slow_grammars_leave_threads_for_anothers(tokenizer, monkeypatch, slow_step):
    release, real, begun = threading.Event(), getattr(GrammarMatcher, slow_step), []

    def slow_for_loud(self, *arguments):
        if self._owner == "loud":
            begun.append(self)
            release.wait(60)
        return real(self, *arguments)

    monkeypatch.setattr(GrammarMatcher, slow_step, slow_for_loud)
    engine, grammar = RandomEngine(tokenizer, max_running=32), "start: /[ab]{3}/"
    try:
        for number in range(40):
            engine.add(request("loud", number, grammar=grammar))
        wait_for(lambda: engine.step() is not None and begun)
        engine.add(request("quiet", 0, grammar=grammar))
        wait_for(lambda: [one for one in engine.step() if isinstance(one, Finished)])
        assert "quiet0" not in engine._generations
        for number in range(40):
            engine.abort(f"loud{number}")
    finally:
        release.set()
    wait_for(lambda: "loud" not in matcher._slow._waiting | matcher._quick._waiting)
    assert len(begun) <= (1 if slow_step == "_begin" else matcher._MASKS_AT_ONCE)
