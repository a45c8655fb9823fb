"""OpenAI's usage and costs, through its SDK."""

import json
import time
from decimal import Decimal

import openai
import pytest

from tests.support.server import MODEL, RATES


@pytest.fixture
def busy(server):
    """Three requests on two keys, one of them a write and one a read. Another tenant is busy too."""
    tenant = server.new_tenant(rates=RATES | {"cache_write": {"30m": "1.25"}}, price={"implicit_ttl": None})
    marked = [{"role": "user", "content": "a" * 100, "prompt_cache_breakpoint": {}}]
    for sender, fields in ((tenant, {"messages": marked}),) * 2 + ((tenant.with_new_key(name="second"), {}),):
        sender.chat(**fields).raise_for_status()
    server.new_tenant().chat().raise_for_status()
    return tenant


def results(page):
    return [result for bucket in page.data for result in bucket.results]


def test_usage_adds_up_to_the_tenants_own_records_in_every_width(busy):
    usage, tokens = busy.sdk.admin.organization.usage, [record["tokens"] for record in busy.records()]
    for width, seconds in (("1m", 60), ("1h", 3600), ("1d", 86_400)):
        page = usage.completions(start_time=int(time.time()) - 3 * seconds, bucket_width=width)
        assert {(one.end_time - one.start_time, one.start_time % seconds) for one in page.data} == {
            (seconds, 0)
        }
        assert (len(page.data) in (4, 5), page.data[0].results, page.has_more) == (True, [], False)
        inputs = [f"input_{name}_tokens" for name in ("uncached", "cached", "cache_write_30m")]
        names = "num_model_requests", *inputs, "output_tokens"
        sums = [sum(getattr(one, name) for one in results(page)) for name in names]
        uncached, read, output = (
            sum(one[name] for one in tokens) for name in ("uncached", "cache_read", "output")
        )
        assert sums == [3, uncached, read, 96, output]


def test_groups_filters_and_pages(busy):
    usage, recently = busy.sdk.admin.organization.usage, int(time.time()) - 600

    def requests(**query):
        return sum(one.num_model_requests for one in results(usage.completions(start_time=recently, **query)))

    grouped = results(usage.completions(start_time=recently, group_by=["api_key_id", "model", "project_id"]))
    assert {(one.api_key_id == busy.key_id, one.model, one.project_id) for one in grouped} == {
        (True, MODEL, busy.id),
        (False, MODEL, busy.id),
    }
    assert [requests(api_key_ids=[busy.key_id]), requests(models=[MODEL], batch=False)] == [2, 3]
    assert [requests(models=["other"]), requests(project_ids=["other"]), requests(batch=True)] == [0, 0, 0]
    first = usage.completions(start_time=recently, bucket_width="1m", limit=8)
    second = usage.completions(start_time=recently, bucket_width="1m", limit=8, page=first.next_page)
    assert (first.has_more, second.has_more, second.data[0].start_time) == (
        True,
        False,
        first.data[-1].end_time,
    )
    for query in ({"limit": 32}, {"end_time": 5}, {"page": "next"}, {"group_by": ["colour"]}):
        with pytest.raises(openai.BadRequestError, match=next(iter(query))):
            requests(**query)


def test_costs_are_exact_numbers_by_line_item(busy):
    recently = int(time.time()) - 600
    page = json.loads(busy.get("/organization/costs", start_time=recently).text, parse_float=Decimal)
    total = sum(one["amount"]["value"] for bucket in page["data"] for one in bucket["results"])
    assert total == sum(Decimal(record["cost"]) for record in busy.records())
    lines = results(busy.sdk.admin.organization.usage.costs(start_time=recently, group_by=["line_item"]))
    [write] = [one for one in lines if one.line_item == f"{MODEL}, cache write 30m"]
    assert (write.quantity, write.amount.value, write.amount.currency) == (96, 0.00012, "usd")
