"""Images in every dialect, on a tiny model that takes them."""

from dataclasses import replace

from tests.support.dialects import DIALECTS, Ask, Call, Picture, Result, Text
from tests.support.image_files import data_url, image_file
from tests.support.server import MODEL

RED, GREEN = image_file(), image_file(color="green")


def test_a_marker_on_an_image_writes_a_lease_that_every_other_dialect_reads(customer, monkeypatch):
    def about(data, question):
        return Ask([("user", [Text("See."), Picture(data, "5m"), Text(question * 40)])])

    first, *others = (one(customer, monkeypatch) for one in DIALECTS)
    written = first.ask(about(RED, "a"), stream=False)
    assert (written.read, written.written > 100, written.uncached > 40) == (0, True, True)
    answers = [one.ask(about(RED, letter), stream=True) for one, letter in zip(others, "bcde", strict=True)]
    assert {(one.read, one.written) for one in answers} == {(written.written, 0)}
    assert first.ask(about(GREEN, "a"), stream=False).read < 16


def test_a_screenshot_in_a_result_makes_the_same_prompt_in_every_dialect(front, monkeypatch):
    def answer(dialect, picture):
        turns = [("user", [Text("Look.")]), ("assistant", [Call("c", "shot", {})])]
        ask = Ask([*turns, ("user", [Result("c", "Done", picture=picture)])])
        return replace(dialect(front.new_tenant(), monkeypatch).ask(ask, stream=False), stop="")

    first, *others = (answer(one, Picture(RED)) for one in DIALECTS)
    assert others == [first] * len(others)
    assert first.uncached > answer(DIALECTS[0], None).uncached + 100


def test_the_count_of_tokens_is_what_is_billed_and_low_detail_is_less(customer):
    api, counts = customer.sdk.responses, []
    for detail in "high", "low":
        part = {"type": "input_image", "image_url": data_url(RED), "detail": detail}
        body = {"model": MODEL, "input": [{"role": "user", "content": [part]}]}
        counts.append(api.input_tokens.count(**body).input_tokens)
        assert api.create(**body, max_output_tokens=1).usage.input_tokens == counts[-1]
    assert counts[0] > counts[1]
