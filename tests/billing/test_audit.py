import re
from datetime import timedelta

import pytest
from msgspec import UNSET, Struct

from saltgate.billing.accounts import keys
from saltgate.billing.accounts.audit import AuditEvent, audit, audit_events
from saltgate.billing.accounts.audit_log import ACTIONS, AuditQuery, list_entries
from saltgate.billing.accounts.audit_names import SOURCES, look_up
from saltgate.billing.accounts.audit_words import title_of
from saltgate.billing.accounts.limits import Limits
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.operations.settings import update_settings


class Terms(Struct):
    fee: Amount | None = None
    rebate_percent: Amount | None = None
    reference: str | None = None
    plan_id: str | None = None
    api_key: str | None = UNSET


async def entries(books, **filters):
    return (await books.do(list_entries, AuditQuery(**filters), PageRequest())).data


def test_every_action_has_a_title_of_its_own_in_words():
    titles = list(map(title_of, ACTIONS))
    assert len(set(titles)) == len(titles)
    irregular = "set|reset|read|made|proven|withdrawn|written off|signed out|turned on|turned off"
    worded = rf"[A-Z][a-z -]+ (\w*[^e]ed|{irregular}|queued again|bound to a provider)"
    assert [one for one in titles if not re.fullmatch(worded, one)] == []


async def test_every_kind_of_thing_can_be_looked_up(books):
    assert await books.do(look_up, [new_id(prefix, books.now) for prefix in SOURCES]) == {}


async def test_a_change_says_what_differs_and_keeps_the_name_of_its_time(books):
    caller = await books.caller("JPY", Limits(daily_budget=Amount(5000), requests_per_minute=9))
    limits = {"daily_budget": "12000", "allowed_models": [], "models": {"my_model": {"monthly_budget": "3"}}}
    await books.send(keys.update_key, caller.key.id, name="prod", limits=limits, transcript_access=False)
    await books.send(keys.update_key, caller.key.id, limits={"models": None})
    await books.send(update_settings, timezone="Asia/Tokyo", seller={"address": "1 Quay\nLeith"})
    await books.send(keys.update_key, caller.key.id, expires_at="2027-02-01T00:00:00Z")
    expiry, removal, change, creation = await entries(books, target_id=caller.key.id)
    assert (creation.target_name, change.target_name, change.tenant_name) == ("default", "prod", "Acme")
    assert creation.changes == ["Requests per minute 9", "Daily budget 5,000 JPY"]
    assert change.changes == [
        "Name default to prod",
        "Daily budget 5,000 to 12,000 JPY",
        "Allowed models all models to no model",
        "On my_model monthly budget none to 3 JPY",
    ]
    assert change.before["limits"] == {"daily_budget": "5000", "allowed_models": None, "models": None}
    assert removal.changes == ["On my_model monthly budget 3 to none (JPY)"]
    assert expiry.changes == ["Expires at none to 1 Feb 2027, 09:00"]
    [settings] = await entries(books, action="settings")
    assert sorted(settings.changes) == ["Seller address none to 1 Quay, Leith", "Time zone UTC to Asia/Tokyo"]


async def test_any_struct_is_put_into_words_without_its_secrets(books):
    caller, plan = await books.caller("EUR"), await books.send(create_plan, name="Gold")
    old, new = Terms(Amount(1), api_key="sk-old"), Terms(Amount("1.5"), Amount(10), "1425", plan.id, "sk-new")
    await books.do(audit, "tenant.update", caller.tenant.id, caller.tenant.id, new, before=old)
    await books.do(audit, "plan.update", None, "gone", before=old, name="Old terms", currency="KWD")
    removal, change, *_ = await entries(books)
    assert change.changes == [
        "Fee 1.00 to 1.50 EUR",
        "Rebate percent none to 10",
        "Reference none to 1425",
        "Plan none to Gold",
    ]
    assert (removal.target_name, removal.changes) == ("Old terms", ["Fee was 1.000 KWD"])
    assert "sk-" not in str(await books.all(audit_events, AuditEvent))


async def test_a_cost_in_another_currency_names_both(books):
    class Cost(Struct):
        per_hour: Amount
        currency: str

    await books.do(audit, "cost.create", None, "new", Cost(Amount(2), "EUR"), before=Cost(Amount(2), "USD"))
    assert (await entries(books))[0].changes == ["Per hour 2.00 USD to 2.00 EUR"]


async def test_filters(books):
    caller, start = await books.caller(), books.now + timedelta(days=1)
    portal = f"user:ana@x.com/{caller.tenant.id}"
    actors = ["user:ana@x.com", portal, "user:dana@x.com", "cli:ana@host", "admin-key@::1"]
    for actor in [*actors, f"key:{caller.key.id}"]:
        books.advance(days=1)
        async with books.database.write(actor) as tx:
            await audit(tx, "cache.purge", caller.tenant.id, caller.tenant.id)

    async def by(**filters):
        return [one.actor_name for one in reversed(await entries(books, **filters))]

    assert await by(actor="Ana@x.com") == ["ana@x.com", "ana@x.com, in the portal"]
    assert await by(actor=portal) == ["ana@x.com, in the portal"]
    assert await by(actor="cli") == ["A command of ana@host"]
    assert await by(actor="admin-key") == ["The admin key, from ::1"]
    assert await by(actor="key", action="cache.purge") == ["The key default"]
    assert await by(actor="%") == []
    assert await by(action="key") == ["Saltgate"]
    assert await by(start=start, end=start + timedelta(days=1)) == ["ana@x.com"]
    for bad in ({"action": "key.eat"}, {"actor": "a\0"}, {"start": start, "end": start}):
        with pytest.raises(InvalidInputError):
            await entries(books, **bad)
