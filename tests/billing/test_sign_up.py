import asyncio
from datetime import timedelta

import pytest
from sqlalchemy import select

from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.accounts.plans import create_plan, update_plan
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    TooManyAttemptsError,
)
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.operations.erasure import erase_tenant
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.sign_up import open_account
from saltgate.billing.operations.sweep import sweep
from saltgate.billing.sign_up import approval, verification
from saltgate.billing.sign_up.addresses import checked_address
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.billing.sign_up.repository import list_applications
from saltgate.billing.sign_up.schemas import Application, SignUp, SignUpSettingsChange
from saltgate.billing.sign_up.settings import update_sign_up_settings
from saltgate.billing.sign_up.tables import sign_ups, trial_claims
from saltgate.billing.users.repository import users_with_email
from saltgate.billing.users.service import remove_user
from tests.support.mail import link_in, text_of

OPEN, APPROVAL = SignUpConfig("open"), SignUpConfig("approval")
ADA, ACME = "ada@example.com", Application("Acme")


async def token_in_mail(post):
    [message] = await post.deliver()
    return link_in(message).rpartition("/console/sign-up/")[2]


async def link_for(post, email=ADA, network="here"):
    await post.books.do(verification.request_link, OPEN, email, network)
    return await token_in_mail(post)


async def signed_up(post, email=ADA, given=ACME):
    return await post.books.do(open_account, OPEN, await link_for(post, email, email), given, "hash")


async def applied(post, email=ADA, given=ACME):
    return await post.books.do(approval.apply, APPROVAL, await link_for(post, email), given)


async def test_nothing_is_made_until_the_link_is_used_and_then_all_is(books, post):
    plan = await books.send(create_plan, name="Start", limits={"requests_per_minute": 5})
    await books.send(update_sign_up_settings, plan_ids=[plan.id], trial_credit="2.5", trial_days=7)
    token = await link_for(post, " Ada@Example.com ")
    for _ in range(2):
        assert (await books.do(verification.sign_up_with_link, token)).email == ADA
    assert await books.all(tenants, Tenant) == await books.do(users_with_email, ADA) == []
    assert (await books.do(list_applications, PageRequest())).data == []

    opened = await books.do(open_account, OPEN, token, ACME, "hash")
    [tenant], [owner] = await books.all(tenants, Tenant), await books.do(users_with_email, ADA)
    assert (tenant.name, tenant.billing, tenant.plan_id, tenant.email) == ("Acme", "prepaid", plan.id, ADA)
    assert (owner.role, owner.tenant_id, opened.key.tenant_id) == ("owner", tenant.id, tenant.id)
    assert (str(tenant.left_to_spend), opened.trial.expires_at) == ("2.5", books.now + timedelta(7))
    assert await books.all(sign_ups, SignUp) == []
    with pytest.raises(NotFoundError):
        await books.do(open_account, OPEN, token, ACME, "hash")
    await books.assert_reconciled()


async def test_the_mail_names_its_sender_and_removing_the_founder_warns_of_the_tenants_address(books, post):
    await books.send(update_settings, seller={"name": "Nimbus AB"})
    founder = (await signed_up(post)).owner.user
    assert post.mailbox.messages[0]["subject"] == "Confirm your address for Nimbus AB"
    assert "still_mailed" in (await books.warned(remove_user, founder.id))[1]


async def test_a_link_expires_and_its_row_goes(books, post):
    token = await link_for(post)
    books.advance(hours=24)
    with pytest.raises(NotFoundError):
        await books.do(open_account, OPEN, token, ACME, "hash")
    await books.do(sweep, timedelta())
    assert await books.all(sign_ups, SignUp) == []


async def test_a_mailbox_gets_one_trial_however_it_is_spelled_and_whatever_became_of_its_account(books, post):
    await books.send(update_sign_up_settings, trial_credit="5")
    first = await signed_up(post, "ada.l@gmail.com")
    await books.do(remove_user, first.owner.user.id)
    await erase_tenant(books.database, first.tenant.id, "test")
    assert first.trial
    for spelling in ("ADA.L@gmail.com", "ada.l+2@gmail.com", "a.d.a.l+x+y@googlemail.com"):
        assert (await signed_up(post, spelling)).trial is None
    for other in ("ada.l@example.com", "adal@example.com"):
        assert (await signed_up(post, other)).trial
    claims = await books.do(lambda tx: tx.connection.execute(select(trial_claims)))
    assert [(len(row), len(row[0])) for row in claims] == [(1, 32)] * 3


async def test_two_workers_give_one_trial_for_two_links_and_one_tenant_for_one(books, post):
    await books.send(update_sign_up_settings, trial_credit="5")
    tokens = [await link_for(post, email) for email in (ADA, "ada+2@example.com")]
    workers = [Database(books.url, lambda: books.now) for _ in range(4)]

    async def use(database, token):
        try:
            async with database.write() as tx:
                return "trial" if (await open_account(tx, OPEN, token, ACME, "hash")).trial else "none"
        except NotFoundError:
            return "used"
        finally:
            await database.close()

    assert sorted(await asyncio.gather(*map(use, workers, tokens * 2))) == ["none", "trial", "used", "used"]
    assert len(await books.all(tenants, Tenant)) == 2


@pytest.mark.parametrize(
    "typed",
    [
        *("ada", "ada@example", "ada@example.com.", "a..b@example.com", '"ada"@example.com', "ada@127.0.0.1"),
        *("ada(1)@example.com", "ada%x@example.com", "a@b@example.com", "a@example.com\nBcc: b@example.com"),
        *("\N{KELVIN SIGN}@example.com", "ada@exämple.com", f"{'a' * 200}@example.com"),
    ],
)
def test_an_address_that_could_be_another_spelling_is_refused(typed):
    with pytest.raises(InvalidInputError):
        checked_address(typed, ())


async def test_only_listed_domains_may_sign_up_even_with_an_earlier_link(books, post):
    listed, token = SignUpConfig("open", ("acme.example",)), await link_for(post)
    for email in (ADA, "ada@notacme.example", "ada@x.acme.example", "ada@acme.example.org"):
        with pytest.raises(InvalidInputError, match="cannot sign up here"):
            await books.do(verification.request_link, listed, email, "here")
    with pytest.raises(InvalidInputError, match="cannot sign up here"):
        await books.do(open_account, listed, token, ACME, "hash")
    await books.do(verification.request_link, listed, "ada@ACME.example", "here")


async def test_it_is_throttled_by_mailbox_by_network_and_in_all(books, post, monkeypatch):
    monkeypatch.setattr(verification, "HOURLY_IN_ALL", 16)

    async def ask(email, network):
        await books.do(verification.request_link, OPEN, email, network)

    for n in range(5):
        await ask(f"ada+{n}@example.com", str(n))
    with pytest.raises(TooManyAttemptsError, match=r"to this address.* in 24 hours"):
        await ask(ADA, "other")
    for n in range(10):
        await ask(f"{n}@example.com", "office")
    with pytest.raises(TooManyAttemptsError, match="your network"):
        await ask("late@example.com", "office")
    await ask("late@example.com", "home")  # the refusals counted for nothing
    with pytest.raises(TooManyAttemptsError, match="Too many people"):
        await ask("later@example.com", "home")
    books.advance(hours=1)
    await ask("later@example.com", "office")
    with pytest.raises(TooManyAttemptsError, match="to this address"):
        await ask(ADA, "other")


async def test_a_stranger_gets_only_a_plan_that_is_on_offer(books, post):
    small, large, private = [await books.send(create_plan, name=name) for name in "SLP"]
    await books.send(update_sign_up_settings, plan_ids=[small.id, large.id])
    token = await link_for(post)
    for plan_id in (None, private.id, "x"):
        with pytest.raises(InvalidInputError, match="on offer"):
            await books.do(open_account, OPEN, token, Application("Acme", plan_id), "hash")
    opened = await books.do(open_account, OPEN, token, Application("Acme", large.id), "hash")
    assert opened.tenant.plan_id == large.id
    token = await link_for(post)
    for plan in (small, large):
        await books.send(update_plan, plan.id, archived=True)
    with pytest.raises(ConflictError, match="No plan is on offer"):
        await books.do(open_account, OPEN, token, ACME, "hash")


async def test_a_plan_that_would_serve_a_stranger_on_credit_is_not_offered(books):
    await books.price()
    for terms, problem in (({"reserved_tokens_per_minute": 5}, "reserves"), ({"currency": "EUR"}, "in EUR")):
        plan = await books.send(create_plan, name="P", **terms)
        with pytest.raises(InvalidInputError, match=problem):
            await books.send(update_sign_up_settings, plan_ids=[plan.id])
    plan = await books.send(create_plan, name="P", monthly_fee="5", included_credit="6")
    _, warnings = await books.warned(update_sign_up_settings, SignUpSettingsChange(plan_ids=[plan.id]))
    assert warnings == ["unpaid_fee", "free_credit"]


async def test_the_operator_is_told_and_can_change_its_decision_until_the_account_is_open(books, post):
    await books.send(update_settings, seller={"email": "sales@example.com"})
    token = await link_for(post)
    with pytest.raises(ForbiddenError, match="approval"):
        await books.do(open_account, APPROVAL, token, ACME, "hash")
    asked = await books.do(approval.apply, APPROVAL, token, Application("Acme", None, "A <b>bot"))
    [told] = await post.deliver()
    assert (told.recipients, "A <b>bot" in text_of(told)) == (["sales@example.com"], True)
    with pytest.raises(NotFoundError):
        await books.do(open_account, OPEN, token, ACME, "hash")
    with pytest.raises(ConflictError, match="waiting already"):
        await applied(post, "ada+2@example.com")

    await books.do(approval.approve, asked.id)
    token = await token_in_mail(post)
    await books.send(approval.decline, asked.id, reason="Not yet.")
    [declined] = await post.deliver()
    assert (declined.recipients, "Not yet." in text_of(declined)) == ([ADA], True)
    with pytest.raises(NotFoundError):
        await books.do(open_account, APPROVAL, token, ACME, "hash")
    assert await books.all(tenants, Tenant) == []

    await books.do(approval.approve, asked.id)
    opened = await books.do(open_account, APPROVAL, await token_in_mail(post), Application("Other"), "hash")
    assert opened.tenant.name == "Acme"
    log = [one for one in await books.all(audit_events, AuditEvent) if one.target_id == asked.id]
    assert [(one.before["status"], one.details["status"], one.names[asked.id]) for one in log] == [
        ("waiting", "approved", ADA),
        ("approved", "declined", ADA),
        ("declined", "approved", ADA),
    ]


async def test_waiting_requests_are_bounded_and_expire(books, post, monkeypatch):
    monkeypatch.setattr(approval, "MOST_WAITING", 1)
    asked = await applied(post)
    with pytest.raises(TooManyAttemptsError):
        await applied(post, "bob@example.com")
    books.advance(days=30)
    with pytest.raises(NotFoundError):
        await books.do(approval.approve, asked.id)
    assert (await applied(post, "bob@example.com")).status == "waiting"
