from typing import Annotated

from litestar import Router, delete, get, post
from litestar.params import FromPath, JSONBody, QueryParameter

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.pools import repository, service
from saltgate.billing.pools.schemas import NewReplica, Replica
from saltgate.gateway.admin.scope import Db
from saltgate.gateway.http.dependencies import InjectedPage

_Force = Annotated[bool, QueryParameter(description="Even if no other replica of its model is ready.")]


@get()
async def list_replicas(db: Db, page: InjectedPage) -> Page[Replica]:
    return await db.read(repository.list_replicas, page)


@post()
async def add_replica(db: Db, data: JSONBody[NewReplica]) -> Replica:
    return await db.change(service.add_replica, data)


@post("/{replica_id:str}/drain", status_code=200)
async def drain_replica(db: Db, replica_id: FromPath[str], force: _Force = False) -> Replica:
    """Send the replica no new requests. Others go on fetching from its cache."""
    return await db.change(service.drain_replica, replica_id, force=force)


@post("/{replica_id:str}/resume", status_code=200)
async def resume_replica(db: Db, replica_id: FromPath[str]) -> Replica:
    return await db.change(service.resume_replica, replica_id)


@delete("/{replica_id:str}", status_code=202)
async def remove_replica(db: Db, replica_id: FromPath[str], force: _Force = False) -> Replica:
    """Let the replica finish its requests, then stop it and delete its cache."""
    return await db.change(service.remove_replica, replica_id, force=force)


router = Router(
    "/replicas",
    route_handlers=[list_replicas, add_replica, drain_replica, resume_replica, remove_replica],
    tags=["Replicas"],
)
