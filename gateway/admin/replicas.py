from typing import Annotated

from litestar import Router, delete, get, post
from litestar.params import FromPath, JSONBody, QueryParameter

from billing.pools import repository, service
from billing.pools.schemas import NewReplica, Replica
from billing.store.transaction import Page
from gateway.admin.scope import Actor
from gateway.http.dependencies import InjectedPage, InjectedServices

_Force = Annotated[bool, QueryParameter(description="Even if no other replica of its model is ready.")]


@get()
async def list_replicas(services: InjectedServices, page: InjectedPage) -> Page[Replica]:
    async with services.database.read() as tx:
        return await repository.list_replicas(tx, page)


@post()
async def add_replica(services: InjectedServices, actor: Actor, data: JSONBody[NewReplica]) -> Replica:
    async with services.change(actor) as tx:
        return await service.add_replica(tx, data)


@post("/{replica_id:str}/drain", status_code=200)
async def drain_replica(
    services: InjectedServices, actor: Actor, replica_id: FromPath[str], force: _Force = False
) -> Replica:
    """It gets no new requests, and others go on fetching from its cache."""
    async with services.change(actor) as tx:
        return await service.drain_replica(tx, replica_id, force=force)


@post("/{replica_id:str}/resume", status_code=200)
async def resume_replica(services: InjectedServices, actor: Actor, replica_id: FromPath[str]) -> Replica:
    async with services.change(actor) as tx:
        return await service.resume_replica(tx, replica_id)


@delete("/{replica_id:str}", status_code=202)
async def remove_replica(
    services: InjectedServices, actor: Actor, replica_id: FromPath[str], force: _Force = False
) -> Replica:
    """It finishes its requests. Then it stops, and its cache is deleted."""
    async with services.change(actor) as tx:
        return await service.remove_replica(tx, replica_id, force=force)


router = Router(
    "/replicas",
    route_handlers=[list_replicas, add_replica, drain_replica, resume_replica, remove_replica],
    tags=["Replicas"],
)
