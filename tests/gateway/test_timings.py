"""How a request's time is divided, and how fast a member works."""

from types import SimpleNamespace

from saltgate.gateway.backends.throughput import Throughput
from saltgate.gateway.telemetry import observation


def test_the_first_step_counts_as_reading_the_prompt_and_not_as_waiting(monkeypatch):
    def timings(step_seconds):
        clock = iter(milliseconds * 10**6 for milliseconds in (0, 2, 100, 101, 200))
        monkeypatch.setattr(observation, "time", SimpleNamespace(time_ns=clock.__next__))
        seen = observation.Observation(observation.Observer(None, None), "chat", "m", {})
        seen.begin("queue")
        seen.begin_prefill(step_seconds)
        seen.begin("decode")
        seen.begin("settle")
        return seen.timings(2).started_ms, seen.timings(2).prompt_ms

    assert [timings(seconds) for seconds in (0.09, 5, None)] == [(10, 91), (2, 99), (100, None)]


def test_a_rate_covers_five_seconds_and_outlives_a_restart():
    clock = SimpleNamespace(now=0)
    rate = Throughput(lambda: clock.now)
    for second in range(21):
        clock.now = second
        rate.sample(100 * min(second, 18))
    assert rate.per_second == 60
    for total in (0, 7):
        clock.now += 1
        rate.sample(total)
    assert rate.per_second == 7
