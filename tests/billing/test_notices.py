"""What tenants and users are told by mail."""

from datetime import timedelta

import pytest

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import NotFoundError, TooManyAttemptsError
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.invoices.overdue import process_overdue
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.models.schemas import ModelChange, ModelDefinition
from saltgate.billing.models.service import change_model, create_model
from saltgate.billing.outbox.alerts import raise_alert
from saltgate.billing.users import repository, resets, service
from saltgate.billing.users.schemas import NewUser
from tests.support.mail import PUBLIC_URL, Post, link_in, text_of, token_in

AP = "ap@acme.example"


def subjects(messages):
    return [one["subject"] for one in messages]


async def joined(books, email, role="owner", tenant_id=None):
    link = await books.do(service.invite_user, NewUser(email, role, tenant_id))
    return await books.do(service.use_link, link.token, "", "hash")


async def invoice_for(books, caller, price):
    await books.post(books.record(caller, price, uncached=10**6))
    books.advance(hours=1)
    return await books.invoice(caller)


async def test_who_pays_gets_each_document_and_no_old_news(books, mailbox):
    caller, price = await books.caller(email=AP), await books.price()
    old = await invoice_for(books, caller, price)
    post = await Post(books, mailbox).turn_on()
    for role in ("owner", "billing", "read_only"):
        await joined(books, f"{role}@acme.example", role, caller.tenant.id)
    await joined(books, "other@example.com", "owner", (await books.caller()).tenant.id)
    assert await post.deliver() == []
    await books.do(service.invite_user, NewUser("invited@acme.example", "owner", caller.tenant.id))
    assert len(await post.deliver()) == 1

    invoice = await invoice_for(books, caller, price)
    sent = await post.deliver()
    assert [one["to"] for one in sent] == [AP, "billing@acme.example", "owner@acme.example"]
    assert sent[0]["subject"] == f"Invoice {invoice.number} from Inference AB"
    assert link_in(sent[0]) == f"{PUBLIC_URL}/console/invoices/{invoice.id}"
    assert f"To pay: {invoice.total.decimal:.2f} USD" in text_of(sent[0])

    await books.do(void_invoice, old.id)
    note = await books.send(create_credit_note, invoice.id, reason="Outage", amount="0.1")
    await books.send(credit_tenant, caller.tenant.id, amount="0.2", reference="wire")
    books.advance(minutes=1)
    await post.deliver()
    books.advance(days=31)
    await process_overdue(books.database)
    await post.deliver()
    files = {
        one["subject"]: [(pdf.get_filename(), pdf.get_content()[:4]) for pdf in one.iter_attachments()]
        for one in mailbox.to(AP)[1:]
    }
    assert files == {
        f"Invoice {old.number} is void": [(f"{old.number}.pdf", b"%PDF")],
        f"Credit note {note.number}": [(f"{note.number}.pdf", b"%PDF")],
        "Receipt for 0.20 USD": [],
        f"Invoice {invoice.number} is overdue": [(f"{invoice.number}.pdf", b"%PDF")],
    }


async def test_a_tenant_hears_once_of_its_budgets_its_balance_and_failed_payments(books, post):
    caller = await books.caller(email=AP)
    budget = {"key_id": caller.key.id, "period": "monthly", "month": "2027-01", "percent": 80}
    raised = [
        ("budget.threshold", budget | {"budget": Amount(10), "spent": Amount(8)}),
        ("balance.low", {"left": Amount("-0.5")}),
        ("payment.failed", {}),
        ("payment.failed", {"invoice_id": "inv_1", "number": "INV-1", "amount_remaining": Amount(3)}),
        ("top_up.stopped", {"explanation": "The card was declined."}),
        ("invoice.waiting", {}),
    ]
    for occasion, (kind, data) in [*enumerate(raised)] * 2:
        await books.do(raise_alert, kind, str(occasion), caller.tenant, **data)
    sent = await post.deliver()
    assert subjects(sent) == [
        "Acme has used 80% of a monthly budget",
        "The credit of Acme is running low",
        "A top-up has failed",
        "The payment of INV-1 has failed",
        "Automatic top-up has stopped for Acme",
    ]
    assert "Spent: 8.00 USD" in text_of(sent[0])


async def test_those_who_use_a_model_hear_of_its_retirement_once_and_of_its_cancellation(
    books, post, tmp_path
):
    user, latecomer, _idle = [await books.caller(email=f"{name}@example.com") for name in "abc"]
    price, cipher = await books.price(), Cipher(tmp_path)
    await books.post(books.record(user, price, uncached=1))
    await books.do(create_model, ModelDefinition(name="m", source="org/model"), cipher)
    await books.do(change_model, "m", ModelChange(retires_at=books.now + timedelta(days=9)), cipher)
    assert [(one["to"], one["subject"]) for one in await post.deliver()] == [
        ("a@example.com", "m retires on 2027-01-24")
    ]
    await books.post(books.record(latecomer, price, uncached=1))
    books.advance(days=1)
    assert [one["to"] for one in await post.deliver()] == ["b@example.com"]
    await books.do(change_model, "m", ModelChange(retires_at=None), cipher)
    assert subjects(await post.deliver()) == ["The retirement of m is cancelled"] * 2


async def test_a_tenants_owner_never_sees_the_link_and_can_mail_only_a_few(books, post):
    owner = await joined(books, "owner@example.com", "owner", (await books.caller()).tenant.id)

    async def as_owner(job, argument):
        async with books.database.write(owner.actor) as tx:
            return await job(tx, argument)

    link = await as_owner(service.invite_user, NewUser("new@example.com", "owner", owner.tenant_id))
    assert (link.token, link.is_mailed) == (None, True)
    [first] = await post.deliver()
    assert first["subject"] == "You are invited to Inference AB"
    for _ in range(2):
        assert (await as_owner(service.renew_link, link.user.id)).token is None
    with pytest.raises(TooManyAttemptsError, match=r"3 links can be mailed to new@example\.com"):
        await as_owner(service.renew_link, link.user.id)
    [last] = await post.deliver()
    with pytest.raises(NotFoundError):
        await books.do(service.use_link, token_in(first), "", "hash")
    assert (await books.do(service.use_link, token_in(last), "", "hash")).id == link.user.id
    with pytest.raises(NotFoundError):
        await books.do(service.use_link, token_in(last), "", "hash")

    for number in range(16):
        link = await as_owner(service.invite_user, NewUser(f"{number}@example.com", "owner", owner.tenant_id))
        await as_owner(service.remove_user, link.user.id)
    one_more = NewUser("more@example.com", "owner", owner.tenant_id)
    with pytest.raises(TooManyAttemptsError, match="20 links"):
        await as_owner(service.invite_user, one_more)
    books.advance(days=1)
    await as_owner(service.invite_user, one_more)
    assert [one["to"] for one in await post.deliver()] == ["more@example.com"]


async def test_each_account_of_an_address_gets_reset_links_that_work_once_and_for_an_hour(books, post):
    operator = await joined(books, "me@example.com")
    await joined(books, "me@example.com", "owner", (await books.caller()).tenant.id)

    async def ask(email="Me@example.com"):
        await books.do(resets.request_reset, email, "network")
        return await post.deliver()

    assert await ask("nobody@example.com") == []
    (first, of_tenant), (second, _) = await ask(), await ask()
    assert "the portal of Acme" in text_of(of_tenant)
    assert [len(await ask()) for _ in range(7)] == [2, 0, 0, 0, 0, 0, 0]
    with pytest.raises(TooManyAttemptsError):
        await ask()
    with pytest.raises(NotFoundError):
        await books.do(service.use_link, token_in(first), "", "new")  # which would sign in
    books.advance(minutes=59)
    await books.do(resets.reset_password, token_in(first), "new")
    hashes = {
        one.user.id: one.password_hash for one in await books.do(repository.accounts_of, "me@example.com")
    }
    assert (hashes.pop(operator.id), *hashes.values()) == ("new", "hash")
    await books.do(resets.user_to_reset, token_in(of_tenant))
    for message in (first, second):
        with pytest.raises(NotFoundError):
            await books.do(resets.reset_password, token_in(message), "again")
    books.advance(minutes=1)
    with pytest.raises(NotFoundError):
        await books.do(resets.reset_password, token_in(of_tenant), "late")
