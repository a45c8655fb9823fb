"""The last step of a sign-up, which makes its tenant, the owner, a key and the trial credit."""

from dataclasses import dataclass
from datetime import timedelta

from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import IssuedKey, NewKey, NewTenant, Tenant
from saltgate.billing.core.errors import ForbiddenError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.ledger.promotions import NewPromotion, Promotion, add_promotion
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.sign_up.addresses import mailbox_hash
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.billing.sign_up.schemas import Application, SignUp, SignUpSettings
from saltgate.billing.sign_up.settings import get_sign_up_settings, picked_plan_id, plans_on_offer
from saltgate.billing.sign_up.tables import sign_ups, trial_claims
from saltgate.billing.sign_up.verification import needs_approval, use_link
from saltgate.billing.users.schemas import User, UserAccount
from saltgate.billing.users.service import set_password
from saltgate.billing.users.tables import users


@dataclass(frozen=True)
class OpenedAccount:
    tenant: Tenant
    owner: UserAccount
    key: IssuedKey
    trial: Promotion | None


async def open_account(
    tx: Transaction, config: SignUpConfig, token: str, given: Application, password_hash: str
) -> OpenedAccount:
    """The transaction's warnings may name other tenants, so they are not for the applicant."""
    sign_up = await use_link(tx, config, token)
    if needs_approval(config, sign_up):
        raise ForbiddenError("An account now needs approval. Open the link again to ask for it.")
    settings = await get_sign_up_settings(tx)
    new = NewTenant(
        sign_up.name or given.name,
        settings.currency,
        billing="prepaid",
        plan_id=await _plan_id(tx, settings, sign_up, given),
        email=sign_up.email,
    )
    tenant = await create_tenant(tx, new)
    owner = User(new_id("user", tx.now), sign_up.email, "owner", tenant.id, tx.now, tx.now, None)
    await tx.add(users, owner)
    await set_password(tx, owner, password_hash)
    await tx.delete(sign_ups, sign_ups.c.id == sign_up.id)
    key, trial = await issue_key(tx, tenant.id, NewKey()), await _give_trial(tx, settings, sign_up, tenant)
    return OpenedAccount(tenant, UserAccount(owner, password_hash), key, trial)


async def _plan_id(
    tx: Transaction, settings: SignUpSettings, sign_up: SignUp, given: Application
) -> str | None:
    """The plan that was approved, while it is on offer."""
    is_on_offer = any(plan.id == sign_up.plan_id for plan in await plans_on_offer(tx, settings))
    return sign_up.plan_id if is_on_offer else await picked_plan_id(tx, given.plan_id)


async def _give_trial(
    tx: Transaction, settings: SignUpSettings, sign_up: SignUp, tenant: Tenant
) -> Promotion | None:
    mailbox = await mailbox_hash(tx, sign_up.email)
    if not (settings.trial_credit and await tx.add_new(trial_claims, mailbox_hash=mailbox)):
        return None
    trial = NewPromotion(settings.trial_credit, "Trial", tx.now + timedelta(settings.trial_days))
    return await add_promotion(tx, tenant.id, trial)
