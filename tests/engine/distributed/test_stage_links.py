"""The links between stages, and what stages on several machines must agree on."""

import socket
import threading

import pytest
from msgspec.structs import replace

from saltgate.engine import ModelError
from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed.pipeline.last_stage import LastStageSource
from saltgate.engine.distributed.pipeline.link import Link
from saltgate.engine.distributed.pipeline.messages import StageReply, terms_of
from saltgate.engine.distributed.pipeline.stages import RemoteStages
from saltgate.engine.loading.sizing import PoolSizer, Room
from saltgate.engine.loading.source import ModelSource


def test_two_stages_that_send_at_once_keep_their_order_and_learn_of_the_end():
    ended = threading.Event()
    one, other = (Link(end, ended.set) for end in socket.socketpair())
    messages = [StageReply(contents=[bytes(size)]) for size in (4 << 20, 1, 100_000, 4 << 20, 2)]
    for message in messages:
        one.send(message)
        other.send(message)
    for link in (one, other):
        assert [link.receive(StageReply) for _ in messages] == messages
    one.close()
    for _ in range(2):
        with pytest.raises(EOFError):
            other.receive(StageReply)
    assert ended.is_set()


def test_a_link_to_a_stage_that_stays_silent_ends():
    ours, theirs = socket.socketpair()
    with theirs, pytest.raises(EOFError):
        Link(ours, lambda: None, silent_seconds=0.01).receive(StageReply)


@pytest.fixture
def config(tiny_model):
    return EngineConfig(model=str(tiny_model), device="cpu", threads=1, pipeline_parallel_size=2)


def test_a_stage_that_chose_otherwise_on_its_machine_is_refused(config):
    last = LastStageSource(config, RemoteStages([], b""))

    def check(**changes):
        first = ModelSource(replace(config, **changes), stage=0)
        last._check_terms(0, terms_of(first, first.layers, is_remote=True))

    check()
    with pytest.raises(ModelError, match="differ in their kernels: stage 0 has Kernels in place of"):
        check(kernels="reference")


def test_the_stage_with_least_room_for_its_layers_sets_the_size_of_the_cache(config):
    source = ModelSource(config)
    sizer = PoolSizer(config, source.plan, source.placement, source.page_bytes, drafter_block_bytes=10)
    last = Room({"full": 10}, 5000, 2000)
    counts = [sizer.page_counts([last, Room({"full": 30}, 9000, usual)])["full"] for usual in (1500, 6000)]
    assert counts == [50, 100]
