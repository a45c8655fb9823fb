"""One-time codes from an authenticator app (RFC 6238), and the recovery codes that stand in for them."""

import base64
import hmac
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

from sqlalchemy import func, select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, ForbiddenError, InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.registry import check_all_servers_have
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users import repository, rules, throttle
from saltgate.billing.users.schemas import Authenticator, SecondStep, Session, User
from saltgate.billing.users.tables import authenticators, recovery_codes, sessions, users

RECOVERY_CODES = 10
APP_SECRET = re.compile(r"[A-Z2-7]{32}")

_APP_CODE = re.compile(r"[0-9]{6}")
_STEP_SECONDS = 30
_QUARTER_HOUR, _DAY = timedelta(minutes=15), timedelta(days=1)
# The most wrong codes in each span. Counted apart, so that guesses at the app's leave recovery open.
_GUESSES: dict[SecondStep, dict[timedelta, int]] = {
    "app": {_QUARTER_HOUR: 5, _DAY: 20},
    "recovery_code": {_QUARTER_HOUR: 5},
}


def new_app_secret() -> str:
    return base64.b32encode(secrets.token_bytes(20)).decode()


def app_uri(secret: str, email: str, issuer: str) -> str:
    """What the QR code says. `issuer` is the name that the app shows."""
    import pyotp

    return pyotp.TOTP(secret).provisioning_uri(email.replace(":", " "), issuer_name=issuer.replace(":", " "))


async def find_authenticator(tx: Transaction, user_id: str) -> Authenticator | None:
    return await tx.first(authenticators, Authenticator, authenticators.c.user_id == user_id)


async def enrolled_users(tx: Transaction, tenant_id: str | None) -> set[str]:
    query = select(users.c.id).join(authenticators).where(users.c.tenant_id == tenant_id)
    return set(await tx.connection.scalars(query))


async def must_enrol(tx: Transaction, user: User) -> bool:
    is_required = (await rules.get_rules(tx, user.tenant_id)).requires_codes
    return is_required and not await find_authenticator(tx, user.id)


async def recovery_codes_left(tx: Transaction, user_id: str) -> int:
    return int(await tx.scalar_one(select(func.count()).where(recovery_codes.c.user_id == user_id)))


async def enrol(tx: Transaction, cipher: Cipher, session: Session, secret: str, code: str) -> list[str]:
    """Turn codes on for the session's user, end its other sessions, and return its recovery codes."""
    await lock_installation(tx)
    user = await repository.get_user(tx, session.user_id)
    if await find_authenticator(tx, user.id):
        raise ConflictError("One-time codes are on already.")
    if (step := _step_of(secret, _plain(code), tx.now)) is None:
        raise InvalidInputError("This is not the app's code. Check the phone's clock.", param="code")
    if not await tx.update(sessions, sessions.c.id == session.id, second_step="app"):
        raise ForbiddenError("You are signed out.")
    await check_all_servers_have(tx, cipher)
    authenticator = Authenticator(new_id("otp", tx.now), user.id, cipher.encrypt(secret), step, tx.now)
    await tx.add(authenticators, authenticator)
    await repository.end_other_sessions(tx, session)
    await audit(tx, "user.codes_on", user.tenant_id, user.id)
    return await _new_recovery_codes(tx, user)


@asynccontextmanager
async def spending(
    database: Database, cipher: Cipher, user: User, typed: str
) -> AsyncIterator[tuple[Transaction, SecondStep]]:
    """A transaction in which the code is used up. A wrong one raises, and stays counted."""
    code = _plain(typed)
    kind: SecondStep = "app" if _APP_CODE.fullmatch(code) else "recovery_code"
    async with database.write() as tx:
        if not (authenticator := await find_authenticator(tx, user.id)):
            raise ConflictError("One-time codes are off for this account.")
        limits = {
            span: {hash_secret(f"{kind} {span} {authenticator.id}"): most}
            for span, most in _GUESSES[kind].items()
        }
        for span, limit in limits.items():
            await throttle.count_attempt(tx, limit, "wrong codes", span)
    async with database.write(user.actor) as tx:
        await lock_installation(tx)
        if kind == "app":
            is_spent = await _spend_app_code(tx, cipher, authenticator, code)
        else:
            is_spent = await _spend_recovery_code(tx, user, code)
        if not is_spent:
            raise InvalidInputError("This code is wrong, or was used already.", param="code")
        for limit in limits.values():
            await throttle.take_back_attempt(tx, limit)
        yield tx, kind


async def renew_recovery_codes(tx: Transaction, user: User) -> list[str]:
    await audit(tx, "user.recovery_codes", user.tenant_id, user.id)
    return await _new_recovery_codes(tx, user)


async def turn_off(tx: Transaction, user: User) -> None:
    """Take away the user's own codes. Where they are required, that is how it moves to another app."""
    await _delete(tx, user)
    await audit(tx, "user.codes_off", user.tenant_id, user.id)


async def reset_codes(tx: Transaction, user_id: str) -> User:
    """Take away the codes of a user who has lost them, and end its sessions."""
    await lock_installation(tx)
    user = await repository.get_user(tx, user_id)
    if user.actor == tx.actor:
        raise ConflictError("Your own codes are turned off under Your account, with a code.")
    if not await _delete(tx, user):
        raise ConflictError(f"{user.email} has no one-time codes.")
    await repository.end_sessions(tx, user.id)
    await audit(tx, "user.codes_reset", user.tenant_id, user.id)
    return user


async def _spend_app_code(tx: Transaction, cipher: Cipher, authenticator: Authenticator, code: str) -> bool:
    try:
        secret = cipher.decrypt(authenticator.encrypted_secret)
    except ConflictError as error:
        problem = "This server cannot read your app's secret, so use a recovery code, and tell the operator."
        raise ConflictError(f"{problem} {error}") from error
    if (step := _step_of(secret, code, tx.now)) is None:
        return False
    is_unused = authenticators.c.id == authenticator.id, authenticators.c.last_step < step
    return await tx.update(authenticators, *is_unused, last_step=step) > 0


async def _spend_recovery_code(tx: Transaction, user: User, code: str) -> bool:
    its = recovery_codes.c.user_id == user.id, recovery_codes.c.code_hash == _hash(user, code)
    if is_spent := await tx.delete(recovery_codes, *its) > 0:
        await audit(tx, "user.recover", user.tenant_id, user.id)
    return is_spent


async def _new_recovery_codes(tx: Transaction, user: User) -> list[str]:
    """Each has 80 random bits, too many to find from a hash."""
    made = [base64.b32encode(secrets.token_bytes(10)).decode().lower() for _ in range(RECOVERY_CODES)]
    await tx.delete(recovery_codes, recovery_codes.c.user_id == user.id)
    rows = [{"user_id": user.id, "code_hash": _hash(user, code)} for code in made]
    await tx.connection.execute(recovery_codes.insert(), rows)
    return ["-".join(re.findall("....", code)) for code in made]


async def _delete(tx: Transaction, user: User) -> bool:
    await tx.delete(recovery_codes, recovery_codes.c.user_id == user.id)
    return await tx.delete(authenticators, authenticators.c.user_id == user.id) > 0


def _step_of(secret: str, code: str, now: datetime) -> int | None:
    """The step that has this code. Those next to the current one count, since clocks differ."""
    import pyotp

    app, current = pyotp.TOTP(secret), int(now.timestamp()) // _STEP_SECONDS
    steps = current + 1, current, current - 1
    return next(
        (one for one in steps if hmac.compare_digest(app.generate_otp(one).encode(), code.encode())), None
    )


def _plain(typed: str) -> str:
    return re.sub(r"[\s-]", "", typed).lower()


def _hash(user: User, code: str) -> bytes:
    return hash_secret(f"{user.id} {code}")
