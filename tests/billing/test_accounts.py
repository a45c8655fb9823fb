from sqlalchemy import select

from saltgate.billing.accounts import keys as service
from saltgate.billing.accounts.credentials import cache_salt, hash_secret
from saltgate.billing.accounts.schemas import NewKey
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.workers.catalog import Catalog


async def test_no_secret_is_stored(books):
    key = await books.do(service.issue_key, (await books.caller()).tenant.id, NewKey())
    admin_key = await books.do(service.replace_admin_key)
    async with books.database.read() as tx:
        stored = str([(await tx.connection.execute(select(table))).all() for table in metadata.sorted_tables])
    assert key.id in stored
    assert key.secret[-12:] not in stored
    assert admin_key[-12:] not in stored


async def test_every_workers_catalog_follows_keys(books):
    catalogs = [Catalog(books.database), Catalog(books.database)]

    async def known(secret):
        for catalog in catalogs:
            await catalog.refresh()
        return [catalog.caller(secret) is not None for catalog in catalogs]

    tenant_id = (await books.caller()).tenant.id
    assert await known("sk-sg-guess") == [False, False]
    key, other = [await books.do(service.issue_key, tenant_id, NewKey()) for _ in range(2)]
    assert await known(key.secret) == [True, True]
    await books.do(service.revoke_key, key.id)
    assert (await known(key.secret), await known(other.secret)) == ([False, False], [True, True])


async def test_only_the_latest_admin_key_works_and_a_given_one_outranks_it(books):
    stored, fixed = Catalog(books.database), Catalog(books.database, hash_secret("given"))
    await stored.refresh()
    assert not stored.is_admin("")
    keys = [await books.do(service.replace_admin_key), await books.do(service.replace_admin_key), "given"]
    await stored.refresh()
    await fixed.refresh()
    assert [stored.is_admin(key) for key in keys] == [False, True, False]
    assert [fixed.is_admin(key) for key in keys] == [False, False, True]


async def test_workers_agree_on_a_salt(books):
    caller, catalogs = await books.caller(), [Catalog(books.database), Catalog(books.database)]
    for catalog in catalogs:
        await catalog.refresh()
    assert catalogs[0].cache_salt(caller.tenant, "") == catalogs[1].cache_salt(caller.tenant, "")
    assert catalogs[0].cache_salt(caller.tenant, "") != cache_salt(b"", caller.tenant.id)


def test_a_callers_salt_cannot_reach_into_another_tenants_space():
    pairs = [("ab", "c"), ("a", "bc"), ("abc", ""), ("ab", "")]
    assert len({cache_salt(b"secret", *pair) for pair in pairs}) == len(pairs)
