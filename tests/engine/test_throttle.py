"""Without a latency target, on a scripted model whose clock follows the work that it does."""

import pytest

from saltgate.engine.messages import SchedulingParams
from saltgate.engine.process.main import _warm_up
from tests.engine.test_fairness import HEAVY, LIGHT, Rig


@pytest.fixture
def rig(tokenizer):
    rig = Rig(tokenizer, budget=256, blocks=4096, max_running=16)
    rig.engine.model._attend = lambda *_: None  # its check of every slot is too slow for long prompts
    return rig


def chat_seconds(rig):
    """It comes just after a step has begun."""
    began = rig.engine.model.now
    rig.step()
    name = rig.send(LIGHT, 40, 32)
    while name in rig.open:
        rig.step()
    return rig.engine.model.now - began


def seconds_to_read(rig, *schedulings, prompt=1000):
    began, names = rig.engine.model.now, [rig.send(one, prompt, 1) for one in schedulings]
    for name in names:
        rig.first_token_seconds(name)
    return rig.engine.model.now - began


@pytest.mark.parametrize(
    "flood", [(3, 2000, 2), (40, 100, 2), (1, 330, 2)], ids=["long prompts", "many", "one after another"]
)
def test_a_chat_beside_a_backlog_takes_under_twice_its_time_alone_and_the_backlog_moves(rig, flood):
    alone = chat_seconds(rig)
    rig.floods[HEAVY] = flood
    rig.step(10)
    before = sum(rig.engine.model.step_sizes)
    for _ in range(12):
        assert chat_seconds(rig) < 2 * alone
        rig.step(3)
    assert sum(rig.engine.model.step_sizes) - before > 12 * (72 + 32)  # a token a step, on average


def test_an_owner_alone_and_a_short_prompt_get_whole_steps(rig):
    rig.send(HEAVY, 4, 100)
    rig.step(5)
    seconds_to_read(rig, HEAVY, prompt=1020)
    assert rig.engine.model.step_sizes[-4:] == [256] * 4
    seconds_to_read(rig, LIGHT, prompt=510)
    assert rig.engine.model.step_sizes[-2:] == [256] * 2


def test_steps_are_whole_again_once_the_others_have_been_away_for_a_while(rig):
    chat_seconds(rig)
    rig.floods[HEAVY] = 2, 1000, 2
    rig.step(200)
    assert max(rig.engine.model.step_sizes[-100:]) < 64
    rig.step(100)
    assert rig.engine.model.step_sizes[-1] == 256


def test_the_first_owner_after_the_warm_up_gets_whole_steps(rig):
    _warm_up(rig.engine)
    rig.send(HEAVY, 4, 100)
    rig.step(5)
    seconds_to_read(rig, HEAVY, prompt=1020)
    assert rig.engine.model.step_sizes[-4:] == [256] * 4


def test_one_stream_costs_many_owners_prompts_little(rig):
    owners = [SchedulingParams(str(number)) for number in range(9)]
    alone = seconds_to_read(rig, *owners)
    rig.send(LIGHT, 4, 5000)
    rig.step(5)
    assert seconds_to_read(rig, *owners) < 1.5 * alone


def test_a_stream_in_a_later_lane_holds_no_prompt_back(rig):
    rig.send(LIGHT, 4, 100)
    rig.step(5)
    seconds_to_read(rig, SchedulingParams("reserved", priority="high"), prompt=1020)
    assert rig.engine.model.step_sizes[-4:] == [256] * 4
