import asyncio

import pytest
from sqlalchemy import text

from saltgate import migrations
from saltgate.billing.accounts import keys, repository
from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.accounts.playground_keys import playground_key, restore_key
from saltgate.billing.accounts.schemas import NewKey, Rotation
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.workers.catalog import Catalog

AT = "'2027-01-01 00:00:00.000000'"


async def working(catalog, secrets):
    await catalog.refresh()
    return [catalog.caller(one) is not None for one in secrets]


async def test_each_old_secret_lasts_its_overlap_unless_a_later_one_is_shorter(books):
    key, catalog = (await books.caller()).key, Catalog(books.database)
    secrets = [key.secret]

    async def rotate(**overlap):
        rotated = await books.do(keys.rotate_key, key.id, Rotation(**overlap))
        secrets.append(rotated.secret)
        return [one.hint for one in rotated.old_secrets]

    await rotate()
    books.advance(hours=1)
    assert await rotate() == [one[-4:] for one in secrets[:2]]
    books.advance(hours=22, minutes=59)
    assert await working(catalog, secrets) == [True, True, True]
    books.advance(minutes=1)
    assert await working(catalog, secrets) == [False, True, True]
    assert await rotate(overlap_seconds=0) == []
    assert await working(catalog, secrets) == [False, False, False, True]
    digest = hash_secret(key.secret).hex()
    with pytest.raises(ConflictError, match="already known"):
        await books.do(keys.import_key, key.tenant_id, NewKey(), digest, fixed_admin_hash=None)


async def test_a_key_keeps_five_old_secrets_and_warns_of_the_one_that_ends(books):
    key = (await books.caller()).key
    books.advance(seconds=1)
    first = await books.do(keys.rotate_key, key.id, Rotation())
    books.advance(seconds=1)
    rotated = await asyncio.gather(*(books.do(keys.rotate_key, key.id, Rotation()) for _ in range(4)))
    async with books.database.write() as tx:
        last = await keys.rotate_key(tx, key.id, Rotation())
    assert [f"ends in {key.hint} stops" in one.message for one in tx.warnings] == [True]
    secrets = [one.secret for one in (key, first, *rotated, last)]
    assert await working(Catalog(books.database), secrets) == [False] + [True] * 6
    await books.do(keys.revoke_key, key.id)
    assert (await books.do(repository.get_listed_key, key.id)).old_secrets == []


async def test_an_overlap_outlasts_the_upgrade(new_database_url):
    database = Database(new_database_url())
    await migrations.upgrade(database, "0001")
    async with database.write() as tx:
        await tx.connection.execute(
            text(f"INSERT INTO tenants VALUES ('t', 'A', 'USD', 'postpaid', '0', 0, {AT})")
        )
        key = text(f"INSERT INTO api_keys VALUES ('k', 't', 'n', 'h', :hash, {AT}, 0, NULL)")
        await tx.connection.execute(key, {"hash": hash_secret("new")})
    await migrations.upgrade(database, "0002")
    async with database.write() as tx:
        rotation = "previous_secret_hash = :hash, previous_secret_expires_at = '2999-01-01 00:00:00.000000'"
        await tx.connection.execute(text(f"UPDATE api_keys SET {rotation}"), {"hash": hash_secret("old")})
    await migrations.upgrade(database)
    assert await working(Catalog(database), ["old", "new", "other"]) == [True, True, False]
    await database.close()


async def test_nothing_replaces_the_playgrounds_key_with_one_that_has_no_limits(books):
    caller = await books.caller()
    asked = playground_key, caller.tenant.id, "Playground"
    key = await books.do(*asked)
    with pytest.raises(InvalidInputError, match="cannot change"):
        await books.send(keys.update_key, key.id, name="Other")
    await books.send(keys.update_key, key.id, expires_at="2027-01-16T00:00:00Z")
    books.advance(days=1)
    with pytest.raises(ConflictError, match="has expired"):
        await books.do(*asked)
    await books.send(keys.update_key, key.id, expires_at=None)
    for one in (key, caller.key):
        await books.do(keys.revoke_key, one.id)
    with pytest.raises(ConflictError, match="restore it"):
        await books.do(*asked)
    with pytest.raises(ConflictError, match="Only the playground"):
        await books.do(restore_key, caller.key.id)
    assert (await books.do(restore_key, key.id)).id == (await books.do(*asked)).id == key.id


@pytest.mark.parametrize("names", [[","], ["", ""], ["m", " , "]])
async def test_allowed_models_that_name_nothing_are_refused(books, names):
    caller, limits = await books.caller(), {"allowed_models": names}
    for change in (
        books.send(keys.update_key, caller.key.id, limits=limits),
        books.send(update_tenant, caller.tenant.id, limits=limits),
        books.send(create_plan, name="Gold", limits=limits),
    ):
        with pytest.raises(InvalidInputError, match="names no model"):
            await change
