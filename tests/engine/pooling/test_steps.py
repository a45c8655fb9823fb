import random
from collections import Counter

import pytest

from saltgate.engine import InvalidRequestError
from saltgate.engine.messages import Encode, Failed, Finished
from saltgate.engine.process.limits import QueueLimits
from tests.support.pooling import BROKEN, ScriptedPooling, encode, rows_of


def finished(events):
    return [one.request_id for one in events if isinstance(one, Finished)]


def tokens_by_first(steps):
    return Counter(one[0] for step in steps for one in step for _ in one)


@pytest.mark.parametrize("seed", range(20))
def test_every_input_is_computed_once_and_every_request_ends_once(seed):
    layers = 1 + seed % 3
    chance, core, requests, events = random.Random(seed), ScriptedPooling(100, 6, layers), {}, []
    for number in range(60):
        inputs = [
            [chance.randrange(900)] * chance.choice([1, 7, 60, 150]) for _ in range(chance.randint(1, 9))
        ]
        share = {"weight": chance.choice([0.5, 3]), "priority": chance.choice(["high", "low"])}
        requests[str(number)] = inputs
        core.add(encode(str(number), inputs, chance.choice("abc"), **share))
        for _ in range(chance.randrange(4)):
            events += core.step()
        if chance.random() < 0.3:
            events += core.abort(str(chance.randint(0, number)))
    while core.request_count:
        events += core.step()

    assert sorted(finished(events)) == sorted(requests)
    for end in (one for one in events if isinstance(one, Finished)):
        rows, expected = (
            rows_of(events, end.request_id),
            [[one[0], len(one)] for one in requests[end.request_id]],
        )
        assert rows == (expected[: len(rows)] if end.aborted else expected)
        begun = end.computed_prompt_tokens - sum(length for _, length in rows)
        assert begun == 0 or (end.aborted and layers > 1 and begun == expected[len(rows)][1] == 150)
    assert all(len(step) == 1 or (len(step) <= 6 and sum(map(len, step)) <= 100) for step in core.steps)
    assert core.step() == []


def test_small_requests_share_a_step():
    core = ScriptedPooling()
    for name in "abcde":
        core.add(encode(name, [[1] * 20]))
    assert finished(core.step()) == list("abcde")


@pytest.mark.parametrize("owner", ["another", "bulk"])
def test_a_query_does_not_wait_for_2048_long_inputs(owner):
    core = ScriptedPooling(1024)
    core.add(encode("bulk", [[1] * 512] * 2048))
    for _ in range(5):
        core.step()
    core.add(encode("query", [[2] * 12], owner))
    assert finished(core.step()) == ["query"]


def test_tokens_follow_weights_however_they_are_sent_and_however_late():
    core = ScriptedPooling()
    core.add(encode("early", [[1] * 90] * 2000))
    for _ in range(100):
        core.step()
    core.steps.clear()
    core.add(encode("weighty", [[2] * 30] * 2000, weight=3))
    for number in range(2000):
        core.add(encode(str(number), [[3] * 5], "many"))
    for _ in range(200):
        core.step()
    served = tokens_by_first(core.steps)
    assert (served[2] / served[1], served[3] / served[1]) == pytest.approx((3, 1), rel=0.05)


def test_a_higher_class_goes_first_whatever_the_weights():
    core = ScriptedPooling()
    core.add(encode("low", [[1] * 50] * 2, priority="low", weight=1000))
    core.add(encode("normal", [[2] * 50] * 2))
    core.add(encode("high", [[3] * 50] * 2, priority="high", weight=0.01))
    assert [finished(core.step()) for _ in range(3)] == [["high"], ["normal"], ["low"]]


@pytest.mark.parametrize("owner", ["another", "long"])
def test_a_stream_of_short_inputs_does_not_starve_a_long_one(owner):
    core, events = ScriptedPooling(), []
    core.add(encode("long", [[1] * 500]))
    for number in range(8):
        core.add(encode(str(number), [[2] * 10] * 10, owner))
        events += core.step()
    assert "long" in finished(events)


@pytest.mark.parametrize("owner", ["another", "first"])
def test_a_query_waits_for_one_layer_of_long_inputs_which_take_turns(owner):
    core, events = ScriptedPooling(layers=10), []
    core.add(encode("first", [[1] * 500] * 2))
    core.add(encode("second", [[2] * 500] * 2))
    for number in range(5):
        for _ in range(7):
            events += core.step()
        core.add(encode(str(number), [[3] * 5], owner))
        assert str(number) in finished(core.step() + core.step())
    layers = [step[0][0] for step in core.steps if len(step[0]) == 500]
    assert layers == ([1] * 10 + [2] * 10) * 2


def test_a_long_input_that_was_begun_is_billed_and_makes_way_when_it_is_left():
    core = ScriptedPooling(layers=2)
    core.add(encode("left", [[1] * 500] * 2))
    core.add(encode("next", [[2] * 500]))
    assert core.step() == []
    assert core.abort("left")[0].computed_prompt_tokens == 500
    assert finished(core.step() + core.step()) == ["next"]


def test_a_result_that_is_not_a_number_fails_only_its_request():
    core = ScriptedPooling()
    core.add(encode("broken", [[BROKEN] * 10] * 50))
    core.add(encode("sound", [[1]]))
    events = core.step()
    assert [one.request_id for one in events if isinstance(one, Failed)] == ["broken"]
    assert (finished(events), core.request_count, core.step()) == (["sound"], 0, [])


@pytest.mark.parametrize(
    "fields",
    [{"inputs": one} for one in ([], [[]], [[1] * 513], [[-1]], [[1000]])]
    + [{"inputs": [[1]], **one} for one in ({"dimensions": 0}, {"dimensions": 3}, {"second_starts": [1, 1]})],
)
def test_what_the_model_cannot_take_is_refused(fields):
    with pytest.raises(InvalidRequestError):
        (core := ScriptedPooling()).add(Encode("", **fields))
    assert core.request_count == 0


def test_one_owners_inputs_leave_room_in_the_queue():
    limits, inputs = QueueLimits(), [[1] * 512] * 2048
    assert sum(limits.enter(encode(str(one), inputs, "loud")) for one in range(40)) == 20
    assert limits.enter(encode("quiet", inputs))
