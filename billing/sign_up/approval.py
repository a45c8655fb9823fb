"""Applying for an account, and the operator's decision, which it can change until the account is opened."""

from datetime import timedelta

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.plans import get_plan
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import ConflictError, TooManyAttemptsError
from saltgate.billing.core.fields import checked_label, optional_paragraph
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.service import operator_name, queue_mail
from saltgate.billing.sign_up import letters
from saltgate.billing.sign_up.addresses import mailbox_hash
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.billing.sign_up.repository import count_waiting, get_application
from saltgate.billing.sign_up.schemas import Application, Refusal, SignUp, Status
from saltgate.billing.sign_up.settings import lock_sign_ups, picked_plan_id
from saltgate.billing.sign_up.tables import sign_ups
from saltgate.billing.sign_up.verification import end_links_of, send_link, use_link
from saltgate.billing.users.repository import list_users

MOST_WAITING = 1000
KEPT_DAYS, APPROVED_DAYS = 30, 7


class _Decision(Struct, frozen=True):
    status: Status
    reason: str | None = None


async def apply(tx: Transaction, config: SignUpConfig, token: str, given: Application) -> SignUp:
    sign_up = await use_link(tx, config, token)
    if await count_waiting(tx, await mailbox_hash(tx, sign_up.email)):
        raise ConflictError("A request from this address is waiting already. The answer will come by mail.")
    if await count_waiting(tx) >= MOST_WAITING:
        raise TooManyAttemptsError("Too many requests are waiting for an answer. Try again later.")
    sign_up = replace(
        sign_up,
        status="waiting",
        expires_at=tx.now + timedelta(KEPT_DAYS),
        name=checked_label(given.name, "name"),
        plan_id=await picked_plan_id(tx, given.plan_id),
        purpose=optional_paragraph(given.purpose, "purpose"),
    )
    await tx.save(sign_ups, sign_up)
    letter = letters.application(sign_up, sign_up.plan_id and (await get_plan(tx, sign_up.plan_id)).name)
    for address in await _deciders(tx):
        await queue_mail(tx, "application", address, letter)
    return sign_up


async def approve(tx: Transaction, sign_up_id: str) -> SignUp:
    """Mail the link that opens the account. Doing it again sends a new one, and ends the last."""
    sign_up = await _decide(tx, await _locked(tx, sign_up_id), _Decision("approved"))
    await send_link(tx, sign_up, letters.approval(await operator_name(tx), sign_up, APPROVED_DAYS))
    return sign_up


async def decline(tx: Transaction, sign_up_id: str, refusal: Refusal) -> SignUp:
    if (before := await _locked(tx, sign_up_id)).status == "declined":
        raise ConflictError(f"The request of {before.email} is declined already.")
    reason = optional_paragraph(refusal.reason, "reason")
    sign_up = await _decide(tx, before, _Decision("declined", reason))
    letter = letters.refusal(await operator_name(tx), sign_up, reason)
    await queue_mail(tx, "sign_up", sign_up.email, letter)
    return sign_up


async def _locked(tx: Transaction, sign_up_id: str) -> SignUp:
    await lock_sign_ups(tx)
    return await get_application(tx, sign_up_id)


async def _decide(tx: Transaction, before: SignUp, decision: _Decision) -> SignUp:
    if not await sends_mail(tx):
        tx.warn("no_mail", f"This server sends no mail, so {before.email} is not told.")
    is_approval = decision.status == "approved"
    expires_at = tx.now + timedelta(APPROVED_DAYS if is_approval else KEPT_DAYS)
    await tx.save(sign_ups, sign_up := replace(before, status=decision.status, expires_at=expires_at))
    await end_links_of(tx, sign_up)
    await audit(
        tx,
        "sign_up.approve" if is_approval else "sign_up.decline",
        None,
        sign_up.id,
        decision,
        before=before,
        name=sign_up.email,
    )
    return sign_up


async def _deciders(tx: Transaction) -> list[str]:
    """The addresses of the operator's users who may decide, or without any the seller's."""
    users = [one for one in await list_users(tx, None) if one.joined_at and one.role != "read_only"]
    addresses = [one.email for one in users] or [(await get_settings(tx)).seller.email]
    return list(filter(None, addresses))
