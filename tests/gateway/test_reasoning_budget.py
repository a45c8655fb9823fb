"""The engine's backend ends reasoning at its budget, for a model that would go on for ever."""

import json

import pytest

from harness.checkpoints import TEMPLATE, write_checkpoint, write_tokenizer
from saltgate.engine import SamplingParams
from saltgate.engine.config import EngineConfig
from saltgate.engine.llm import load_engine
from saltgate.engine.messages import Allowance
from saltgate.engine.text.chat import Tool, ToolChoice
from saltgate.engine.text.formats import THINK
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.engine import EngineBackend
from saltgate.gateway.backends.interface import Job, JobOutput
from saltgate.gateway.inference.reply import whole_choices
from saltgate.gateway.prompts import Conversation, ConversationMessage, TextPart

OPENING = "assistant:{{ '' if enable_thinking is false else '<think>' }}"
TOOL = Tool("weigh", None, {"properties": {"unit": {"enum": ["kg"]}}, "required": ["unit"]}, True, "tools")


class InProcess:
    def __init__(self, core):
        self.core, self.info = core, core.info

    async def generate(self, request, control, receive, images):
        self.core.add(request)
        events = []
        while self.core.request_count:
            events += self.core.step()
        for event in events[:-1]:
            receive(event)
        return events[-1]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("thinker"))
    write_tokenizer(folder, template=TEMPLATE.replace("assistant:", OPENING))
    core = load_engine(EngineConfig(model=str(folder), kv_cache_tokens=2048))
    return EngineBackend(InProcess(core), core.tokenizer)


async def choices_of(backend, max_tokens, **options):
    """With a budget of 7 tokens, and a model that says "a" wherever it may."""
    sampling = SamplingParams(n=2, seed=0, max_tokens=max_tokens, logit_bias={97: 100}, reasoning_budget=7)
    conversation = Conversation([ConversationMessage("user", parts=[TextPart("<think>")])], **options)
    [rendered] = await backend.render([conversation], sampling)
    grammar = rendered.grammars[0].source if rendered.grammars else None
    control = JobControl(Allowance(max_tokens, final=True))
    job = Job(
        request_id="r", rendered=rendered, sampling=sampling, salt=b"", control=control, grammar=grammar
    )
    await backend.execute(job, (events := []).append)
    return whole_choices([one.output for one in events if isinstance(one, JobOutput)], 2)


async def test_the_answer_follows_and_the_count_is_the_budget_and_the_marker(backend):
    for choice in await choices_of(backend, 20):
        assert [(part.kind, part.text) for part in choice.parts] == [
            ("reasoning", "a" * 7),
            ("text", "a" * 5),
        ]
        assert choice.reasoning_tokens == 7 + len(THINK.closing)


async def test_a_call_follows(backend):
    for choice in await choices_of(
        backend, 200, tools=[TOOL], tool_choice=ToolChoice("required", parallel=False)
    ):
        reasoning, call = choice.parts
        assert (reasoning.text, call.name, json.loads(call.text)) == ("a" * 7, "weigh", {"unit": "kg"})
        assert choice.finish_reason == "tool_calls"


async def test_a_marker_in_a_message_opens_nothing(backend):
    assert [choice.text for choice in await choices_of(backend, 20, thinking=False)] == ["a" * 20] * 2
