"""Idefics3 against `transformers`, as a small random checkpoint and as SmolVLM."""

import pytest
from PIL import Image, ImageDraw

from harness.images import SMOL_VLM, Oracle, file_of, question, shapes, write_idefics3
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.models.families import locate_model

GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, dtype="float32", quantization="none", kv_cache_tokens=4096, max_num_batched_tokens=50)


@pytest.mark.parametrize("size", [(96, 96), (200, 70), (33, 500), (1, 1), (97, 49), (3000, 2)])
def test_an_image_of_any_size_gives_the_oracles_tokens(llm, oracle, size):
    messages = [question(image := shapes(*size), "What is it?")]
    reply = llm.chat(messages, GREEDY)
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == oracle.greedy(messages, [image], 8)


def test_several_images_in_several_turns_give_the_oracles_tokens(llm, oracle):
    images = [shapes(90, 40, 1), shapes(50, 60, 2), shapes(20, 90, 3)]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    messages = [question("Look:\n", *images[:2], " alike?"), answer, question("And", images[2])]
    reply = llm.chat(messages, GREEDY)
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == oracle.greedy(messages, images, 8)


@pytest.mark.real_model
def test_smolvlm_describes_a_picture_with_default_settings():
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).ellipse((50, 50, 250, 250), fill="red")
    message = question(file_of(image, "JPEG"), "What colour is the circle?")
    message["content"][0]["detail"] = "low"
    llm = LLM(locate_model(SMOL_VLM).folder, kv_cache_tokens=1024)
    assert "red" in llm.chat([message], GREEDY).text.lower()
