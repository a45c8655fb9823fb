from types import SimpleNamespace

import pytest

from saltgate.gateway.admission import linger


class Loop:
    def __init__(self):
        self.now, self.timers = 0, []

    def time(self):
        return self.now

    def call_at(self, when, callback):
        self.timers.append((when, callback))

    def run_timer(self):
        [(self.now, callback)], self.timers = self.timers, []
        callback()


class Sender:
    def __init__(self, shared, loop, queued_at):
        self.shared, self.loop, self.sent_at = shared, loop, []
        loop.now = queued_at
        shared.add(self)

    def send_queued(self):
        self.shared.discard(self)
        self.sent_at.append(self.loop.now)


def test_queues_of_one_moment_go_together_and_a_younger_one_waits_out_its_own_time(monkeypatch):
    loop, shared = Loop(), linger.Linger()
    monkeypatch.setattr(linger, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    taken_along, *senders = (Sender(shared, loop, at) for at in (0, 0.010, 0.011, 0.019))
    shared.discard(taken_along)
    while loop.timers:
        loop.run_timer()
    assert taken_along.sent_at == []
    assert [at for sender in senders for at in sender.sent_at] == pytest.approx([0.030, 0.030, 0.039])
