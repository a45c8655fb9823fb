from collections.abc import Iterator

from billing.pools.repository import all_replicas
from gateway.doctor.findings import Finding, Setup
from gateway.server.pools.reach import check_reach
from gateway.store import run_job


def check_ray(setup: Setup) -> Iterator[Finding]:
    """The replicas are as a running gateway last saw them."""
    if not (address := setup.config.ray_address):
        return
    check_reach(address)
    yield Finding("ok", "ray", f"{address} takes connections")
    for replica in run_job(setup.config.database_url, all_replicas, None) if setup.is_migrated else ():
        subject, status = f"replica {replica.number} of {replica.model}", replica.status
        if replica.model not in setup.config.pools:
            advice = f"unless another gateway does, use `saltgate replicas remove {replica.id} --force`"
            yield Finding("warn", subject, f"these settings do not serve its model; {advice}")
        elif status.phase == "ready":
            yield Finding("ok", subject, f"{replica.state}, on {status.host}")
        else:
            text = f"{status.phase} {status.detail}".strip() + "; watch it with `saltgate replicas list`"
            yield Finding("FAIL" if status.phase == "failed" else "warn", subject, text)
