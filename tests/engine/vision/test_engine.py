"""Images with the rest of the engine: chunks, the cache, preemption, choices, drafts, shares and ranks."""

import shutil
from collections import defaultdict

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from harness.checkpoints import edit_json
from harness.images import TILE_TOKENS, file_of, question, shapes, write_idefics3
from harness.towers import TOWERS, write_tower_checkpoint
from saltgate.engine import LLM, InvalidRequestError, SamplingParams
from saltgate.engine.config import TierConfig
from saltgate.engine.messages import (
    Delta,
    Finished,
    Generate,
    Pixels,
    PixelsWanted,
    RetainedRange,
    Retention,
    SchedulingParams,
)
from saltgate.engine.scheduler import image_memory
from saltgate.engine.text.image_files import chat_of
from saltgate.engine.vision.families.qwen import plan_qwen3_vl
from saltgate.engine.vision.processor import Size

EXACT = {"device": "cpu", "dtype": "float32", "quantization": "none", "threads": 1, "kv_cache_tokens": 4096}
GREEDY = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
ONE, OTHER = (file_of(shapes(64, 56, seed)) for seed in (1, 2))
CHAT = [question("Compare ", ONE, " with ", OTHER, "?")]


@pytest.fixture(scope="module")
def idefics3(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module", params=["idefics3", *TOWERS])
def folder(request, tmp_path_factory, idefics3):
    if request.param == "idefics3":
        return idefics3
    return write_tower_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def expected(folder):
    return tokens_of(LLM(folder, max_num_batched_tokens=2048, **EXACT).chat(CHAT, GREEDY))


def tokens_of(completion):
    return completion.choices[0].token_ids


class Worker:
    """Drives an engine as an HTTP worker does, and notes what it was asked for."""

    def __init__(self, folder, **settings):
        self.core = LLM(folder, **EXACT | settings)._core
        self.images, self.replies, self.finished, self.wanted = {}, defaultdict(list), {}, []

    def encoded(self, messages):
        return self.core.tokenizer.encode_chat_at(chat_of(messages), [], 2048)

    def add(self, name, messages, sampling=GREEDY, owner="", salt=b"", **fields):
        encoded = self.encoded(messages)
        self.images[name] = encoded.images
        fields |= {"tiles": encoded.images.tiles, "scheduling": SchedulingParams(owner)}
        self.core.add(Generate(name, encoded.token_ids, sampling, salt, **fields))

    def step(self, answers=True):
        for event in self.core.step():
            if isinstance(event, PixelsWanted):
                self.wanted.append(event)
                if answers:
                    self.answer(event)
            elif isinstance(event, Delta):
                self.replies[event.request_id, event.choice] += event.token_ids
            elif isinstance(event, Finished):
                self.finished[event.request_id] = event

    def answer(self, wanted):
        images = self.images[wanted.request_id]
        for indexes in images.by_image(wanted.tiles):
            for index, data in zip(indexes, images.pixels(indexes), strict=True):
                self.core.receive(Pixels(wanted.request_id, wanted.choice, index, data))

    def run(self):
        while self.core.request_count:
            self.step()
        assert not self.core._vision.resources.memory._limit._held

    def ask(self, name, messages, **options):
        self.add(name, messages, **options)
        self.run()
        return self.replies[name, 0]


@pytest.mark.parametrize("budget", [7, 40])
def test_small_steps_and_several_choices_change_nothing(folder, expected, budget):
    worker = Worker(folder, max_num_batched_tokens=budget)
    worker.ask("a", CHAT, sampling=replace(GREEDY, n=3))
    assert [worker.replies["a", choice] for choice in range(3)] == [expected] * 3


def test_a_second_question_needs_no_pixels_wherever_the_image_ends_in_a_block(folder):
    worker = Worker(folder)
    for length in (1, 6, 11):
        first, second = ([question("x" * length, ONE, text)] for text in ("Why?", "How?"))
        worker.ask(f"first {length}", first)
        worker.ask(f"branch {length}", [question("x" * length, ONE, "But?")])  # a recurrent model's snapshot
        worker.wanted.clear()
        reply = worker.ask(f"second {length}", second)
        assert not worker.wanted
        assert reply == worker.ask(f"cold {length}", second, salt=b"other")
        assert len(worker.wanted) == 1


def test_a_prompt_resumes_inside_an_image_of_which_only_blocks_are_left(folder, expected):
    worker = Worker(folder)
    worker.ask("first", [question("Compare ", ONE, "!")])
    worker.core._vision.resources.tails.forget("")
    assert worker.ask("second", CHAT) == expected


def test_two_images_of_one_size_share_no_block(idefics3):
    worker = Worker(idefics3)
    for length in range(16):  # so that the image begins at each place in a block
        first, second = ([question("x" * length, image)] for image in (ONE, OTHER))
        worker.ask("first", first)
        worker.ask("second", second)
        start = worker.images["second"].tiles[0].start
        assert worker.finished["second"].reused_tokens == start // 16 * 16


def test_preempted_prompts_ask_for_their_pixels_again(folder):
    chats = [[question(shapes(200, 40, seed), "?")] for seed in (1, 2)]
    roomy = Worker(folder)
    length = len(roomy.encoded(chats[0]).token_ids)
    pool = (length // 16 + 1) * 32
    long = replace(GREEDY, max_tokens=pool - length)  # so that one reply evicts all of the other's blocks
    tight = Worker(folder, kv_cache_tokens=pool)
    for name, chat in zip("ab", chats, strict=True):
        tight.add(name, chat, long)
    tight.run()
    assert tight.core.scheduler.preemptions
    assert len(tight.wanted) > 2
    assert [tight.replies[name, 0] for name in "ab"] == [
        roomy.ask(name, chat, sampling=long) for name, chat in zip("ab", chats, strict=True)
    ]


def test_drafts_change_nothing(folder, expected):
    assert tokens_of(LLM(folder, speculative="ngram", **EXACT).chat(CHAT, GREEDY)) == expected


def test_a_draft_model_changes_nothing(idefics3):
    llm = LLM(idefics3, draft_model=str(idefics3), **EXACT)
    llm._core._speculator.drafter.cost = 0.01  # a model is too dear to draft for itself
    helped = llm.chat(CHAT, GREEDY)
    assert helped.drafted_tokens
    assert tokens_of(helped) == tokens_of(LLM(idefics3, **EXACT).chat(CHAT, GREEDY))


def test_replayed_steps_of_int8_go_on_from_an_image(folder):
    """The second reply's steps are replays of the first's, at other positions."""
    settings = EXACT | {"quantization": "int8", "speculative": "off"}
    used = LLM(folder, **settings)
    used.generate(["Salt"], GREEDY)
    assert tokens_of(used.chat(CHAT, GREEDY)) == tokens_of(LLM(folder, **settings).chat(CHAT, GREEDY))


def test_a_kept_image_is_read_from_disk_after_a_restart(idefics3, tmp_path):
    settings = {"tiers": TierConfig(disk_tokens=4096, folder=str(tmp_path))}
    chat, before = [question(ONE, "What does this picture show?")], Worker(idefics3, **settings)
    stop = (len(before.encoded(chat).token_ids) - 1) // 16 * 16
    reply = before.ask("a", chat, retention=Retention("acme", 0, new=[RetainedRange(0, stop, 2**60)]))
    before.core.tiers.transfers.flush()
    shutil.copytree(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    after = Worker(idefics3, tiers=TierConfig(disk_tokens=4096, folder=str(copy)))
    assert after.ask("a", chat) == reply
    assert (after.finished["a"].reused_tokens, after.wanted) == (stop, [])


def test_encoding_is_spread_over_steps_and_charged_to_its_owner(idefics3):
    worker = Worker(idefics3, max_num_batched_tokens=16)
    worker.add("stream", [question("Hi")], replace(GREEDY, max_tokens=1000), owner="light")
    worker.add("image", [question(ONE)], replace(GREEDY, max_tokens=1), owner="heavy")
    vision, layers = worker.core._vision, []
    worker.core._vision = vision._replace(
        encode=lambda work: (layers.append(sum(one.layers for one in work)), vision.encode(work))
    )
    queue, steps = worker.core.scheduler.shares.queues[SchedulingParams("heavy")], 0
    while "image" not in worker.finished:
        worker.step()
        steps += 1
    tiles = worker.images["image"].tiles
    assert layers == [1] * 3 * len(tiles)
    assert len(worker.replies["stream", 0]) >= steps - 3
    encoding = 3 * len(tiles) * vision.resources.layer_cost(tiles[0].shape)
    assert queue.served == encoding + worker.finished["image"].computed_prompt_tokens


def test_prompts_that_wait_for_pixels_hold_up_nobody_and_take_bounded_memory(idefics3, monkeypatch):
    for name in ("_LEAST_BYTES", "_PIXEL_BYTES_A_PROMPT"):
        monkeypatch.setattr(image_memory, name, 0)  # so there is room for one prompt
    worker = Worker(idefics3)
    for number in range(6):
        worker.add(str(number), [question(file_of(shapes(50, 50, number)))])
    worker.add("text", [question("Hi")])
    for _ in range(12):
        worker.step(answers=False)
    assert list(worker.finished) == ["text"]
    assert [one.request_id for one in worker.wanted] == ["0"]
    [aborted] = worker.core.abort("0")
    assert aborted.computed_prompt_tokens == 0
    worker.answer(worker.wanted[0])  # which comes too late
    worker.run()
    assert list(worker.finished) == ["text", *"12345"]


@pytest.mark.parametrize("budget", [7, 2048])
def test_a_prompt_with_many_pixels_holds_only_a_part_at_a_time(folder, expected, monkeypatch, budget):
    monkeypatch.setattr(image_memory, "_PIXEL_BYTES_A_PROMPT", 1)  # so each part is one tile
    worker, held = Worker(folder, max_num_batched_tokens=budget), []
    worker.add("a", CHAT)
    images = worker.core._generations["a"].choices[0].sequence.images
    while worker.core.request_count:
        asked = len(worker.wanted)
        worker.step(answers=False)
        for wanted in worker.wanted[asked:]:
            worker.step()  # which it must sit out
            worker.answer(wanted)
        held.append(len(images.pixels))
    assert [one.tiles for one in worker.wanted] == [[index] for index in range(len(images.tiles))]
    assert (max(held), worker.replies["a", 0]) == (1, expected)


def test_a_prompt_holds_five_of_qwens_largest_images_and_counts_as_that():
    settings = {"patch_size": 16, "max_pixels": 4096**2}
    vision = plan_qwen3_vl({"vision_config": {}}, settings)
    memory, tiles = image_memory.PixelMemory(vision), vision.processor.layout(Size(2048, 2048)).tiles * 47
    assert memory.tiles_at_once(tiles) == 5
    assert memory.take("a", tiles) == (64 << 20) + vision.tower.held_bytes(tiles[0])


def test_neither_typed_tokens_nor_token_ids_make_an_image(idefics3):
    llm = LLM(idefics3, **EXACT)
    real = llm.chat([question(ONE, "?")], GREEDY)
    [forged] = llm.generate([real.prompt_token_ids], GREEDY)
    assert forged.reused_tokens == 0
    assert tokens_of(forged) != tokens_of(real)
    typed = "<image><fake_token_around_image>\ufdd00000:00auto\ufdd0"
    prompt = llm.chat([question(typed, ONE, typed)], GREEDY).prompt_token_ids
    assert prompt.count(260) == real.prompt_token_ids.count(260) == 5 * TILE_TOKENS
    assert bytes(one for one in prompt if one < 256).count(b"<image><fake_token_around_image>") == 2


@pytest.mark.parametrize("lacking", ["weights", "config", "valid config"])
def test_a_checkpoint_that_cannot_take_images_serves_text_as_before(idefics3, tmp_path, lacking, caplog):
    shutil.copytree(idefics3, tmp_path, dirs_exist_ok=True)
    if lacking == "weights":
        tensors = load_file(idefics3 / "model.safetensors")
        save_file(
            {name: one for name, one in tensors.items() if "vision" not in name},
            tmp_path / "model.safetensors",
        )
    elif lacking == "config":
        (tmp_path / "preprocessor_config.json").unlink()
    else:
        edit_json(tmp_path / "preprocessor_config.json", size="large")
    llm, whole = LLM(tmp_path, **EXACT), LLM(idefics3, **EXACT)
    assert "is served without images" in caplog.text
    assert (llm._core.info.takes_images, whole._core.info.takes_images) == (False, True)
    assert llm._core._opener._identity == whole._core._opener._identity
    assert llm.chat([question("Hi")], GREEDY) == whole.chat([question("Hi")], GREEDY)
    with pytest.raises(InvalidRequestError, match="takes no images"):
        llm.chat(CHAT, GREEDY)


@pytest.mark.own_network
def test_two_ranks_give_one_ranks_tokens(tmp_path):
    """Qwen3-VL has the most to share with them: positions in a grid, and embeddings for later layers."""
    folder = write_tower_checkpoint(tmp_path, "qwen3_vl")
    split = LLM(folder, tensor_parallel_size=2, **EXACT)
    assert tokens_of(split.chat(CHAT, GREEDY)) == tokens_of(LLM(folder, **EXACT).chat(CHAT, GREEDY))
