from functools import partial

import click

from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.pools import repository, service
from saltgate.billing.pools.schemas import NewReplica, Replica, ReplicaRole
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.settings import choice_of

_replica = click.argument("replica_id", metavar="REPLICA")
_force = click.option("--force", is_flag=True, help="Even if no other replica of its model is ready.")


@click.group()
def replicas() -> None:
    """Manage engines on Ray. REPLICA is an id. A running gateway carries the changes out."""


@replicas.command("list")
@database_report
async def list_replicas(tx: Transaction) -> list[Replica]:
    """List the replicas, as they were last seen."""
    return await every_page(partial(repository.list_replicas, tx))


@replicas.command("add")
@click.argument("model")
@click.option("--role", type=choice_of(ReplicaRole), default="decode", show_default=True)
@database_job
async def add(tx: Transaction, model: str, role: ReplicaRole) -> Replica:
    """Add a replica of the model that is served under this name."""
    return await service.add_replica(tx, NewReplica(model, role))


@replicas.command("drain")
@_replica
@_force
@database_job
async def drain(tx: Transaction, replica_id: str, force: bool) -> Replica:
    """Give a replica no new requests. Others go on fetching from its cache."""
    return await service.drain_replica(tx, replica_id, force=force)


@replicas.command("resume")
@_replica
@database_job
async def resume(tx: Transaction, replica_id: str) -> Replica:
    """Give a drained replica requests again."""
    return await service.resume_replica(tx, replica_id)


@replicas.command("remove")
@_replica
@_force
@database_job
async def remove(tx: Transaction, replica_id: str, force: bool) -> Replica:
    """Let a replica finish its requests, then stop it and delete its cache."""
    return await service.remove_replica(tx, replica_id, force=force)
