import pytest

from harness.checkpoints import END, OTHER_END, VOCAB_SIZE, write_checkpoint
from saltgate.engine import LLM, InvalidRequestError, ModelError, OutputConstraint, SamplingParams


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_each_end_of_sequence_id_stops(llm, end):
    [choice] = llm.generate(["a"], SamplingParams(logit_bias={end: 100}))[0].choices
    assert (choice.token_ids, choice.text, choice.finish_reason) == ([end], "", "stop")


def test_a_padding_id_is_never_sampled(llm):
    sampling = SamplingParams(n=8, max_tokens=200, temperature=2, seed=0, ignore_eos=True, logprobs=20)
    for choice in llm.generate(["a"], sampling)[0].choices:
        assert max(choice.token_ids) < VOCAB_SIZE
        assert max(other.token_id for token in choice.logprobs for other in token.top) < VOCAB_SIZE


def test_a_seed_gives_the_same_reply_alone_in_a_batch_and_from_the_cache(llm):
    sampling = SamplingParams(max_tokens=40, seed=7, ignore_eos=True, logprobs=0)
    prompt = "a prompt that is longer than one block of the cache"
    [alone] = llm.generate([prompt], sampling, salt="alone")
    batched = llm.generate(["other " * 30, prompt, "x"], sampling, salt="batched")[1]
    [cached] = llm.generate([prompt], sampling, salt="alone")
    assert (alone.reused_tokens, batched.reused_tokens, cached.reused_tokens) == (0, 0, 48)
    assert alone.choices[0].token_ids == batched.choices[0].token_ids == cached.choices[0].token_ids


@pytest.mark.parametrize(
    ("generation", "override"), [({"top_k": 1}, {"top_k": 0}), ({"do_sample": False}, {"temperature": 1})]
)
def test_the_generation_config_gives_the_defaults(tmp_path, generation, override):
    llm = LLM(write_checkpoint(tmp_path, generation=generation))

    def distinct_replies(**params):
        [completion] = llm.generate(["a"], SamplingParams(n=4, max_tokens=8, seed=0, **params))
        return len({tuple(choice.token_ids) for choice in completion.choices})

    assert (distinct_replies(), distinct_replies(**override)) == (1, 4)


def test_a_refused_batch_leaves_the_engine_usable(llm):
    with pytest.raises(InvalidRequestError, match="outside the vocabulary"):
        llm.generate(["fine", [VOCAB_SIZE]])
    assert (
        llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=3, logit_bias={97: 100})).text
        == "aaa"
    )


def test_a_constraint_holds_a_completion_and_a_chat(llm):
    sampling = SamplingParams(n=3, seed=0, constraint=OutputConstraint("choice", ["rock salt", "sea salt"]))
    for completion in (
        *llm.generate(["a", [1]], sampling),
        llm.chat([{"role": "user", "content": "Hi"}], sampling),
    ):
        assert {(one.text, one.finish_reason) for one in completion.choices} <= {
            ("rock salt", "stop"),
            ("sea salt", "stop"),
        }


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"constraint": OutputConstraint("regex", "(a")}, "constraint"),
        (
            {"constraint": OutputConstraint("json", {"type": "integer", "minimum": 2, "maximum": 1})},
            "constraint",
        ),
        ({"constraint": OutputConstraint("regex", "a"), "min_tokens": 2}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"reasoning_budget": -1}, "reasoning_budget"),
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": ["a" * 129]}, "bad_words"),
        ({"bad_words": ["a" * 64]}, "bad_words"),  # in tokens, with its space
        ({"bad_words": ["a"] * 1025}, "bad_words"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"stop_token_ids": [1] * 257}, "stop_token_ids"),
    ],
)
def test_sampling_that_cannot_be_served_is_refused_by_name(llm, settings, param):
    with pytest.raises(InvalidRequestError) as raised:
        llm.generate(["a"], SamplingParams(**settings))
    assert raised.value.param == param


def test_a_small_cache_shortens_the_context_and_a_reply_ends_there(tiny_model):
    llm = LLM(tiny_model, kv_cache_tokens=70)
    assert "context 64 tokens" in llm.description
    [choice] = llm.generate([[1] * 60], SamplingParams(ignore_eos=True))[0].choices
    assert (len(choice.token_ids), choice.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 5000}, "only 2048 positions"),
        ({"max_model_len": 100, "kv_cache_tokens": 64}, "raise kv_cache_tokens"),
        ({"kv_cache_tokens": 10**15}, "is missing; it would fit with --kv-cache-tokens"),
        ({"quantization": "int3"}, "quantization must be one of none, int8, int4, fp8"),
        ({"block_size": 0}, "block_size must be at least 1"),
        ({"device": "cpu", "kernels": "triton"}, "run on a GPU"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cause(tiny_model, settings, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(tiny_model, **settings)
