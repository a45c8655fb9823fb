"""Checks this host's port, folders and spool."""

import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from saltgate.billing.metering.spool import spool_folder, unposted_usage
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.server.address import Address

_LEAST_BYTES = 100 * 10**6
_LOW_BYTES = 2 * 10**9


def check_address(setup: Setup) -> Iterator[Finding]:
    place = f"{setup.host} port {setup.port}"
    try:
        Address.find_free(setup.host, setup.port)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            yield Finding("warn", "address", f"{place} is taken; unless that is this server, change --port")
        else:
            yield Finding("FAIL", "address", f"cannot listen on {place}: {error}; change --host or --port")
    else:
        yield Finding("ok", "address", f"{place} is free")


def check_folders(setup: Setup) -> Iterator[Finding]:
    config, engines = setup.config, list(setup.engines.values())
    if any(setup.models[name].engine_spec for name in setup.stored_models):
        engines.append(config.engine_defaults)
    yield _folder("data", config.data_dir)
    if config.ray_address:  # the engines' folders are on its nodes
        return
    if any(engine.tiers.disk_tokens != 0 for engine in engines):
        yield _folder("cache", config.cache_dir or config.data_dir / "cache")
    for folder in sorted({engine.weights_dir for engine in engines if engine.weights_dir}):
        yield _folder("weights", Path(folder))


def check_spool(setup: Setup) -> Iterator[Finding]:
    """Report records that wait in a spool, as they do when the database is down or is the wrong one."""
    own, findings = setup.stored[1] if setup.stored else None, []
    for folder in sorted(spool_folder(setup.config.data_dir, "").glob("*")):  # one for each installation
        for line in unposted_usage(folder):
            if folder.name == own:
                advice = "start a server with this data folder, and look into and remove any .rejected file"
            else:
                advice = "keep this data folder, and serve the database that they are for with it"
            findings.append(Finding("FAIL" if folder.name == own else "warn", "spool", f"{line}; {advice}"))
    yield from findings or [Finding("ok", "spool", "no records wait")]


def is_writable(path: Path) -> bool:
    """Whether the path can be written or, if it is missing, be made."""
    nearest = _nearest_existing(path)
    return os.access(nearest, os.R_OK | os.W_OK) and (nearest == path or nearest.is_dir())


def _folder(name: str, given: Path) -> Finding:
    folder, subject, other = given.expanduser().resolve(), f"{name} folder", f"choose another --{name}-dir"
    nearest = _nearest_existing(folder)
    if not (nearest.is_dir() and is_writable(nearest)):
        return Finding("FAIL", subject, f"cannot write in {nearest}; mend its permissions, or {other}")
    free = shutil.disk_usage(nearest).free
    state = f"{folder} has {free / 10**9:,.1f} GB free"
    if free < _LOW_BYTES:
        return Finding("FAIL" if free < _LEAST_BYTES else "warn", subject, f"{state}; make room, or {other}")
    return Finding("ok", subject, state)


def _nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if os.access(one, os.F_OK))
