"""Gemma 3's and Qwen's processors and towers against transformers."""

import json
import random
import shutil
import time
from functools import cache, partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from harness.checkpoints import edit_json
from harness.images import question
from harness.towers import IMAGE, KINDRED_TOWERS, TOWERS, oracle_processor, write_tower_checkpoint
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine import llm as library
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.engine.devices import placement
from saltgate.engine.loading import drafters
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.loading.vision import load_tower
from saltgate.engine.messages import Generate, RetainedRange, Retention
from saltgate.engine.vision.families import read_vision_plan
from saltgate.engine.vision.families.qwen import MOST_TOKENS
from saltgate.engine.vision.processor import Size
from tests.support.engines import ScriptedDrafter, all_logits, note_logits
from tests.support.kernels import TRITON_DEVICE

EXACT = {"quantization": "none", "dtype": "float32", "speculative": "off"}
# The oracle would take an image's token in the reply for a part of an image.
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logit_bias={IMAGE: -100})
MOST_ERROR = 1e-4
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 20,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}

every_family = pytest.mark.parametrize("family", TOWERS)


def noise(width, height):
    """An image in which no two patches are alike."""
    return Image.fromarray(
        np.random.default_rng([width, height]).integers(256, size=(height, width, 3), dtype="u1")
    )


# The first image is tokens 28 to 64 or later, and the second ends before token 144.
TWO_IMAGES = question(
    "Here is the first: ", noise(80, 50), "and", noise(30, 45), " How do they differ, if at all?" * 2
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: write_tower_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copy(checkpoint, family, tmp_path):
    return shutil.copytree(checkpoint(family), tmp_path / "copy")


@cache
def oracle(folder, family):
    return oracle_processor(folder, family), AutoModelForImageTextToText.from_pretrained(folder)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def ask(checkpoint, family, monkeypatch):
    """Asks, and compares the prompt and the logits of each drawn token with the oracle's."""
    noted = note_logits(monkeypatch)

    @torch.no_grad()
    def ask(llm, message, sampling=GREEDY, *, most_error=MOST_ERROR, **pixel_settings):
        noted.clear()
        completion, (processor, model) = llm.chat([message], sampling), oracle(checkpoint(family), family)
        images = [part["image"] for part in message["content"] if part["type"] == "image"]
        text = processor.apply_chat_template([message], add_generation_prompt=True)
        inputs = processor(text=[text], images=[images], return_tensors="pt", **pixel_settings)
        prompt, reply = completion.prompt_token_ids, completion.choices[0].token_ids
        assert prompt == inputs["input_ids"][0].tolist()
        tokens = torch.tensor([prompt + reply])
        types = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs.update({"input_ids": tokens, types: (tokens == IMAGE).long(), "attention_mask": None})
        expected = model(**inputs).logits[0, len(prompt) - 1 : -1]
        rows = {tuple(before): row for _, before, row in noted}
        actual = torch.stack([rows[*prompt, *reply[:at]] for at in range(len(reply))])
        assert relative_error(actual[:, :IMAGE], expected[:, :IMAGE]) < most_error
        return completion

    return ask


def pixels_of(plan, image):
    """The tiles as the tower gets them: [tiles, 3, height, width]."""
    tiles = plan.processor.cut(image)
    layout = plan.processor.layout(Size(*image.size))
    assert [tile.size for tile in tiles] == [tile[:2] for tile in layout.tiles]
    scale, means, deviations = plan.tower.normalization
    return ((np.stack(tiles) * scale - means) / deviations).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("family", ["gemma3"])
@pytest.mark.parametrize("settings", [{}, PAN_AND_SCAN])
def test_gemmas_pixels(copy, family, settings):
    edit_json(copy / "preprocessor_config.json", **settings)
    plan, expected = read_vision_plan(Checkpoint(copy)), oracle_processor(copy, family).image_processor
    for size in [
        (1, 2),
        (48, 48),
        (59, 50),
        (60, 50),
        (39, 20),
        (38, 20),
        (75, 30),
        (41, 103),
        (500, 21),
        (99, 19),
    ]:
        wanted = np.stack(expected(noise(*size))["pixel_values"])
        np.testing.assert_allclose(pixels_of(plan, noise(*size)), wanted, atol=1e-5)
    assert len(plan.processor.at_low_detail().layout(Size(500, 21)).tiles) == 1


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_qwens_pixels(copy, family):
    plan, expected = read_vision_plan(Checkpoint(copy)), oracle_processor(copy, family).image_processor
    for size in [(1, 2), (12, 20), (28, 36), (64, 64), (67, 69), (300, 111), (7, 1400), (200, 1)]:
        wanted, [pixels] = expected(noise(*size)), pixels_of(plan, noise(*size))
        _, height, width = wanted["image_grid_thw"][0]
        patches = np.stack(wanted["pixel_values"]).reshape(height // 2, width // 2, 2, 2, 3, 2, 4, 4)
        first_frame = patches[..., 0, :, :].transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, height * 4, width * 4)
        np.testing.assert_allclose(pixels, first_frame, atol=1e-5)


@pytest.mark.parametrize("family", ["qwen3_5"])
@pytest.mark.parametrize(
    ("least", "most"), [(256, 4096), (3136, 200_000), (4096, 4096), (65_536, 16_777_216)]
)
def test_qwens_sizes_are_the_oracles_and_bounded(copy, least, most):
    edit_json(copy / "preprocessor_config.json", min_pixels=least, max_pixels=most)
    processor, chance = read_vision_plan(Checkpoint(copy)).processor, random.Random(0)
    for _ in range(2000):
        short = int(2 ** chance.uniform(0, 11))
        width, height = chance.sample([short, int(short * 200 ** chance.random())], 2)
        [tile] = processor.layout(Size(width, height)).tiles
        assert (tile.height, tile.width) == smart_resize(height, width, 8, least, min(most, MOST_TOKENS * 64))
        assert tile.tokens <= processor.largest_tile.tokens <= MOST_TOKENS


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_qwen_stretches_an_image_that_is_thinner_than_the_oracle_takes(copy):
    processor = read_vision_plan(Checkpoint(copy)).processor
    for thin, taken in [((1000, 2), (1000, 5)), ((1, 16_384), (82, 16_384))]:
        [tile] = processor.layout(Size(*thin)).tiles
        assert [tile] == processor.layout(Size(*taken)).tiles
        assert [one.size for one in processor.cut(noise(*thin))] == [(tile.width, tile.height)]


@every_family
def test_images_of_several_shapes(checkpoint, family, ask):
    llm = LLM(checkpoint(family), **EXACT)
    for size in [(3, 5), (48, 48), (200, 90), (9, 150)]:
        ask(llm, question(noise(*size), "What is this?"))
    ask(llm, question(noise(20, 30), noise(30, 20), noise(20, 30)))
    ask(LLM(checkpoint(family), kernels="reference", **EXACT), TWO_IMAGES)


@pytest.mark.parametrize("family", ["gemma3"])
def test_gemmas_tower_adds_its_norms_offset_in_float32_as_on_a_gpu(checkpoint, family, monkeypatch):
    monkeypatch.setattr(placement.Placement, "activation_dtype", torch.bfloat16)
    source = ModelSource(EngineConfig(model=str(checkpoint(family)), kernels="reference", **EXACT))
    projector = oracle(checkpoint(family), family)[1].model.multi_modal_projector
    matrix = projector.mm_input_projection_weight.bfloat16().T.contiguous()
    x = torch.randn(9, matrix.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = torch.nn.functional.linear(projector.mm_soft_emb_norm(x), matrix)
    assert torch.equal(load_tower(source)._tower._project(x, None), expected)


@pytest.mark.parametrize("family", ["gemma3"])
def test_pan_and_scan(copy, ask):
    edit_json(copy / "preprocessor_config.json", **PAN_AND_SCAN)
    prompt = ask(LLM(copy, **EXACT), TWO_IMAGES, **PAN_AND_SCAN).prompt_token_ids
    assert prompt.count(IMAGE) == 6 * 36


@every_family
@pytest.mark.parametrize("budget", [7, 40])
def test_in_chunks_and_preempted(checkpoint, family, ask, budget, monkeypatch):
    def preempting():
        running = scheduler.running
        if running and due and due[0](running[0]):
            due.pop(0)
            scheduler._preempt(running[0])
        return step()

    llm = LLM(checkpoint(family), max_num_batched_tokens=budget, **EXACT)
    due = [lambda sequence: sequence.computed > 40, lambda sequence: sequence.output_length == 3]
    scheduler, step = llm._core.scheduler, llm._core.step
    monkeypatch.setattr(llm._core, "step", preempting)
    ask(llm, TWO_IMAGES)
    assert scheduler.preemptions == 2


@every_family
@pytest.mark.parametrize("cached", [16, 32, 144], ids=["before", "within", "after"])
def test_from_a_stored_prefix_that_ends(checkpoint, family, ask, cached, tmp_path, monkeypatch):
    def start():
        return LLM(checkpoint(family), tiers=TierConfig(disk_tokens=None, folder=str(tmp_path)), **EXACT)

    writer, until_ms = start(), int(time.time() + 3600) * 1000
    retention = Retention("owner", 0, new=[RetainedRange(at, cached, until_ms) for at in (0, cached)])
    with monkeypatch.context() as patch:
        patch.setattr(library, "Generate", partial(Generate, retention=retention))
        prompt = writer.chat([TWO_IMAGES], SamplingParams(max_tokens=1)).prompt_token_ids
    writer._core.tiers.transfers.flush()
    assert (prompt[cached - 1 : cached + 1] == [IMAGE] * 2, IMAGE in prompt[cached:]) == (
        cached == 32,
        cached < 144,
    )
    assert ask(start(), TWO_IMAGES).reused_tokens == cached


@every_family
def test_with_drafts(checkpoint, family, ask, monkeypatch):
    def often_right(sequence):
        return reply[sequence.output_length] ^ (sequence.output_length % 5 == 0)

    sampling, plain = (
        replace(GREEDY, max_tokens=20),
        LLM(checkpoint(family), **EXACT),
    )
    reply = plain.chat([TWO_IMAGES], sampling).choices[0].token_ids
    monkeypatch.setattr(drafters, "SuffixDrafter", lambda: ScriptedDrafter(often_right))
    monkeypatch.setattr(placement.Placement, "free_rows", 16)
    drafted = ask(LLM(checkpoint(family), **EXACT | {"speculative": "suffix"}), TWO_IMAGES, sampling)
    assert drafted.drafted_tokens > drafted.accepted_tokens > 10


@every_family
def test_int8_stays_close_in_steps_that_were_recorded_for_text(checkpoint, family, ask):
    llm = LLM(checkpoint(family), device="cpu", quantization="int8", dtype="bfloat16", speculative="off")
    llm.generate(["Hi"], GREEDY)
    assert llm._core._runner._graphs._by_size
    ask(llm, TWO_IMAGES, most_error=0.15)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_on_triton(checkpoint, family, ask, monkeypatch):
    triton = pytest.importorskip("saltgate.engine.kernels.triton")
    monkeypatch.setattr(placement, "select_kernels", lambda *_: triton.TritonKernels(TRITON_DEVICE))
    ask(
        LLM(checkpoint(family), **EXACT), question(noise(32, 16)), SamplingParams(max_tokens=2, temperature=0)
    )


@every_family
def test_text_is_as_without_the_tower(copy, family, checkpoint):
    tokens = random.Random(0).choices(range(256), k=60)
    logits = all_logits(LLM(copy, **EXACT), tokens)
    (copy / "preprocessor_config.json").unlink()
    assert "takes images" not in (text_only := LLM(copy, **EXACT)).description
    assert all_logits(text_only, tokens).equal(logits)
    with torch.no_grad():
        expected = oracle(checkpoint(family), family)[1](torch.tensor([tokens])).logits[0]
    assert relative_error(logits, expected) < MOST_ERROR


def edit_part(folder, part, **changes):
    file = folder / "config.json"
    edit_json(file, **{part: json.loads(file.read_text())[part] | changes})


def rewrite_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "prefixes"),
    [
        ("gemma3", {"vision_tower.": "vision_tower.vision_model."}),
        (
            "gemma3",
            {
                "vision_tower.": "model.vision_tower.vision_model.",
                "multi_modal": "model.multi_modal",
                "language_model.model.": "model.language_model.",
            },
        ),
        ("qwen2_5_vl", {"visual.": "model.visual.", "model.": "model.language_model."}),
    ],
)
def test_tensors_under_other_names(copy, ask, prefixes):
    def renamed(name):
        return next(
            (name.replace(old, new, 1) for old, new in prefixes.items() if name.startswith(old)), name
        )

    rewrite_tensors(copy, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})
    ask(LLM(copy, **EXACT), TWO_IMAGES)


@pytest.mark.parametrize("family", KINDRED_TOWERS)
def test_towers_before_experts(checkpoint, family, ask):
    ask(LLM(checkpoint(family), **EXACT), TWO_IMAGES)


@pytest.mark.parametrize("family", ["qwen3_vl_moe"])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_qwen3_vls_experts_are_published_transposed_and_may_be_saved_otherwise(copy, ask, is_transposed):
    model = AutoModelForImageTextToText.from_pretrained(copy)
    weights = {
        name: (one.mT if is_transposed and ".experts." in name else one).clone().contiguous()
        for name, one in model.state_dict().items()
    }
    save_file(weights, copy / "model.safetensors")
    ask(LLM(copy, **EXACT), TWO_IMAGES)


@every_family
def test_configs_as_they_were_published(copy, family, ask):
    config, pixels = (
        json.loads((copy / f"{name}.json").read_text()) for name in ("config", "preprocessor_config")
    )
    text, vision = config["text_config"], config["vision_config"]
    vision.pop("rope_parameters", None)
    if family == "gemma3":
        pixels |= dict.fromkeys([*PAN_AND_SCAN, "do_convert_rgb"])
    elif family == "qwen3_5":
        vision["deepstack_visual_indexes"] = []
    else:
        rope = text.pop("rope_parameters")
        kind = (
            {"rope_type": "default", "mrope_interleaved": True} if family == "qwen3_vl" else {"type": "mrope"}
        )
        text |= {
            "rope_theta": rope["rope_theta"],
            "rope_scaling": kind | {"mrope_section": rope["mrope_section"]},
        }
    if family == "qwen2_5_vl":
        config, size = config.pop("text_config") | config, pixels.pop("size")
        pixels |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    (copy / "config.json").write_text(json.dumps(config))
    (copy / "preprocessor_config.json").write_text(json.dumps(pixels))
    ask(LLM(copy, **EXACT), TWO_IMAGES)


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_settings_within_the_processors_config(copy, ask):
    pixels = json.loads((copy / "preprocessor_config.json").read_text())
    (copy / "preprocessor_config.json").unlink()
    (copy / "processor_config.json").write_text(json.dumps({"image_processor": pixels}))
    ask(LLM(copy, **EXACT), TWO_IMAGES)


@pytest.mark.parametrize("family", ["qwen2_5_vl"])
def test_a_head_that_only_the_text_config_calls_tied(copy):
    edit_part(copy, "text_config", tie_word_embeddings=True)
    rewrite_tensors(
        copy, lambda tensors: {name: one for name, one in tensors.items() if "lm_head" not in name}
    )
    assert LLM(copy, **EXACT).chat([TWO_IMAGES], GREEDY).choices[0].token_ids


@every_family
def test_where_only_the_text_model_was_quantized(copy, ask):
    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and "vis" not in name]:
            scales = tensors[name].abs().amax(1, keepdim=True) / 448
            tensors |= {name: (tensors[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
        return tensors

    rewrite_tensors(copy, quantized)
    edit_json(copy / "config.json", quantization_config={"quant_method": "fp8"})
    ask(LLM(copy, speculative="off"), TWO_IMAGES, most_error=0.3)


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("gemma3", {"image_size": 96}, "must be the tower's image_size"),
        ("gemma3", {"patch_size": 6}, "mm_tokens_per_image"),
        ("qwen3_5", {"patch_size": 8}, "patch_size and merge_size"),
        ("qwen3_5", {"num_heads": 8}, "num_heads"),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 7]}, "deepstack_visual_indexes"),
        ("qwen2_5_vl", {"window_size": 4}, "window_size"),
        ("qwen2_5_vl", {"hidden_act": "quick_gelu"}, "hidden_act"),
    ],
)
def test_a_tower_that_cannot_be_honoured_is_left_out(copy, change, cause, caplog):
    edit_part(copy, "vision_config", **change)
    assert "takes images" not in LLM(copy, **EXACT).description
    assert cause in caplog.text


@pytest.mark.parametrize("family", ["qwen2_5_vl"])
def test_sections_of_rope_that_do_not_add_up_are_refused(copy):
    edit_part(copy, "text_config", rope_parameters={"mrope_section": [2, 3, 4]})
    with pytest.raises(ModelError, match="mrope_section must add up to 8"):
        LLM(copy)
