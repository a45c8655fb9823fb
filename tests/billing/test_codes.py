import asyncio
from types import SimpleNamespace

import pyotp
import pytest
from sqlalchemy import select

from saltgate.billing.accounts.audit import audit_events
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    TooManyAttemptsError,
)
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.core.store.database import Database
from saltgate.billing.users import codes, repository, resets, service, sessions
from saltgate.billing.users.schemas import NewUser, SignInClient, UserAccount

HERE = SignInClient("192.0.2.1", "192.0.2.1", "")


@pytest.fixture
async def ada(books, tmp_path):
    """A user who has just turned codes on."""
    link = await books.do(service.invite_user, NewUser("ada@example.com", "billing"))
    user = await books.do(service.use_link, link.token, "", "hash")
    cipher, secret = Cipher(tmp_path), codes.new_app_secret()

    async def begin(password_hash="hash", method="password"):
        return (await books.do(sessions.start_session, UserAccount(user, password_hash), HERE, method)).secret

    async def finish(pending, code, database=books.database, cipher=cipher):
        done = await sessions.finish_sign_in(database, cipher, pending, code, HERE)
        return await books.do(repository.find_session, done.secret)

    def code(step=0):
        return pyotp.TOTP(secret).at(int(books.now.timestamp()) + 30 * step)

    session, _other = [await books.do(repository.find_session, await begin()) for _ in range(2)]
    with pytest.raises(InvalidInputError):
        await books.do(codes.enrol, cipher, session, secret, code(5))
    recovery = await books.do(codes.enrol, cipher, session, secret, code())
    assert [one.id for one in await books.do(repository.list_sessions, user.id)] == [session.id]
    return SimpleNamespace(
        user=user, secret=secret, recovery=recovery, session=session, begin=begin, finish=finish, code=code
    )


async def test_no_session_exists_before_a_code_and_each_works_once_on_two_workers(books, ada):
    pending = await ada.begin()
    assert await books.do(repository.find_session, pending) is None
    for spent_or_far_off in (ada.code(), ada.code(-1), ada.code(2)):
        with pytest.raises(InvalidInputError):
            await ada.finish(pending, spent_or_far_off)
    other_worker = Database(books.url, lambda: books.now)
    for code, kind in ((ada.code(1), "app"), (ada.recovery[0].upper(), "recovery_code")):
        both = [ada.finish(await ada.begin(), code, one) for one in (books.database, other_worker)]
        outcomes = await asyncio.gather(*both, return_exceptions=True)
        assert [one.second_step for one in outcomes if not isinstance(one, InvalidInputError)] == [kind]
    await other_worker.close()
    await ada.finish(pending, ada.recovery[1])
    with pytest.raises(ForbiddenError, match="has ended"):
        await ada.finish(pending, ada.recovery[2])
    assert await books.do(codes.recovery_codes_left, ada.user.id) == 8
    async with books.database.read() as tx:
        stored = str([(await tx.connection.execute(select(one))).all() for one in metadata.sorted_tables])
    assert [one for one in (ada.secret, ada.recovery[2].replace("-", "")) if one in stored] == []


async def test_guesses_are_limited_and_recovery_outlasts_that_and_a_lost_key(books, ada, tmp_path):
    for _ in range(4):
        books.advance(minutes=15)
        for _ in range(5):
            with pytest.raises(InvalidInputError):
                await ada.finish(await ada.begin(), ada.code(9))
        with pytest.raises(TooManyAttemptsError):
            await ada.finish(await ada.begin(), ada.code())
    books.advance(minutes=15)
    with pytest.raises(TooManyAttemptsError):
        await ada.finish(await ada.begin(), ada.code())
    assert await ada.finish(await ada.begin(), ada.recovery[0], cipher=Cipher(tmp_path / "elsewhere"))
    books.advance(days=1)
    with pytest.raises(ConflictError, match="use a recovery code"):
        await ada.finish(await ada.begin(), ada.code(), cipher=Cipher(tmp_path / "elsewhere"))
    assert await ada.finish(await ada.begin(), ada.code())


async def test_a_link_leads_to_the_code_too_and_only_a_reset_takes_it_away(books, ada):
    late = await ada.begin()
    books.advance(minutes=10)
    with pytest.raises(ForbiddenError):
        await ada.finish(late, ada.code())
    with_old_password, link = await ada.begin(), await books.do(service.renew_link, ada.user.id)
    await books.do(service.use_link, link.token, "", "new")
    with pytest.raises(ForbiddenError):
        await ada.finish(with_old_password, ada.code())
    pending = await ada.begin("new", "link")
    assert await books.do(repository.list_sessions, ada.user.id) == []
    assert (await ada.finish(pending, ada.code())).method == "link"

    with pytest.raises(ConflictError, match="Your own"):
        async with books.database.write(ada.user.actor) as tx:
            await codes.reset_codes(tx, ada.user.id)
    await books.do(codes.reset_codes, ada.user.id)
    assert await books.do(repository.list_sessions, ada.user.id) == []
    assert await books.do(repository.find_session, await ada.begin("new"))
    assert "user.codes_reset" in list(
        await books.do(lambda tx: tx.connection.scalars(select(audit_events.c.action)))
    )


async def test_use_is_noted_every_few_minutes_and_a_user_with_codes_can_be_removed(books, ada):
    started, noted = books.now, []
    for _ in range(3):
        books.advance(minutes=3)
        await sessions.note_use(books.database, *await books.do(repository.list_sessions, ada.user.id))
        [session] = await books.do(repository.list_sessions, ada.user.id)
        noted.append((session.last_used_at - started).seconds // 60)
    assert noted == [0, 6, 6]
    await ada.begin()
    await books.do(service.remove_user, ada.user.id)
    assert await books.do(codes.find_authenticator, ada.user.id) is None


async def test_a_reset_password_still_needs_a_code(books, ada, post):
    earlier = await ada.begin()
    await books.do(resets.reset_password, await post.reset_token(ada.user.email), "new")
    with pytest.raises(ForbiddenError, match="has ended"):
        await ada.finish(earlier, ada.code(1))
    pending = await ada.begin("new")
    assert await books.do(repository.list_sessions, ada.user.id) == []
    assert await ada.finish(pending, ada.code(1))
