from datetime import datetime
from zoneinfo import ZoneInfo

from tests.support.commands import said
from tests.support.server import serve_upstream


def test_reports_and_exports_count_in_the_billing_zone_unless_they_name_another(
    tmp_path, upstream, run, redis_url
):
    valkey = "--redis-url", redis_url.replace("redis://", "valkey://")  # as its providers spell it
    with serve_upstream(tmp_path, upstream, *valkey) as server:
        server.admin("PATCH", "/billing", json={"timezone": "Pacific/Kiritimati"}).raise_for_status()
        tenant, zone = server.new_tenant(), ZoneInfo("Pacific/Kiritimati")
        before, request_id = datetime.now(zone).replace(tzinfo=None).isoformat(), tenant.chat().json()["id"]
        for named, hour in (({}, "T00:00:00+14:00"), ({"timezone": "UTC"}, "T00:00:00Z")):
            [row] = tenant.get("/account/usage", bucket="month", **named).json()["data"]
            assert row["start"].endswith(f"-01{hour}")
            exported = tenant.get("/account/exports/usage", **{"from": before}, **named).text
            assert (request_id in exported) == (not named)
        assert request_id in said(run(f"export usage --from {before}"))
