"""A PostgreSQL URL or connection string. libpq reads it, so each option means what it does to psql."""

import os
import re
import ssl
from urllib.parse import quote, unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Conninfo

from saltgate.billing.core.errors import StoreError

_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://")
_KEYWORD = re.compile(r"\s*\w+\s*=")
_FORM = "the database URL must look like postgresql://user:password@host/name or sqlite:///file"
# Not a port that is followed by a query with an @ in it.
_PASSWORD = re.compile(r"^([^:/?@\[]*:)(?!\d+[/,?][^@]*=)([^@]*)@")
_BAD_OPTION = re.compile(r'URI query parameter: "\w+"|connection option "\w+"')
_DEFAULTS = {
    "connect_timeout": "10",
    "fallback_application_name": "saltgate",
    # So that a host which vanishes is given up in 15 seconds, and not when TCP would, hours later.
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "tcp_user_timeout": "15000",
}


class PostgresqlUrl:
    """The libpq `options` of a URL, with our defaults where neither it nor a `PG*` variable gives one."""

    def __init__(self, text: str) -> None:
        self._given = _parse(text)
        chosen = _from_environment() | self._given
        has_several_hosts = "," in chosen.get("host", "") + chosen.get("hostaddr", "")
        defaults = _DEFAULTS | ({"target_session_attrs": "read-write"} if has_several_hosts else {})
        self.options = {name: value for name, value in defaults.items() if name not in chosen}
        self.options |= self._given | {"client_encoding": "UTF8"}
        if chosen.get("sslrootcert") == "system":
            _use_system_certificates()

    def __str__(self) -> str:
        """The URL without its password and options, for messages."""
        user, password = self._given.get("user", ""), ":***" * ("password" in self._given)
        hosts, ports = (self._given.get(name, "").split(",") for name in ("host", "port"))
        addresses = ",".join(
            (f"[{host}]" if ":" in host else quote(host, safe="")) + (port and f":{port}")
            for host, port in zip(hosts, ports * len(hosts), strict=False)
        )
        return f"postgresql://{user and f'{user}{password}@'}{addresses}/{self._given.get('dbname', '')}"


def _parse(text: str) -> dict[str, str]:
    if scheme := _SCHEME.match(text):
        # People paste passwords as they are, and libpq would end one at a slash.
        rest = _PASSWORD.sub(
            lambda found: f"{found[1]}{quote(unquote(found[2]), safe='')}@", text[scheme.end() :]
        )
        if rest.partition("?")[0].count("@") > 1:  # part of the password would be shown as the host
            raise StoreError("write an @ in the database's password as %40")
        text = f"postgresql://{rest}"
    elif not _KEYWORD.match(text):
        raise StoreError(_FORM)
    try:
        return {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except (ProgrammingError, UnicodeError) as error:
        if bad := _BAD_OPTION.search(str(error)):  # libpq's other complaints may quote the password
            raise StoreError(
                f"the database URL has an invalid {bad[0]}; libpq's options are allowed"
            ) from None
        raise StoreError(_FORM) from None


def _from_environment() -> dict[str, str]:
    return {
        option.keyword.decode(): os.environ[option.envvar.decode()]
        for option in Conninfo.get_defaults()
        if option.envvar and option.envvar.decode() in os.environ
    }


def _use_system_certificates() -> None:
    """Tell psycopg's own OpenSSL where this system keeps its certificates."""
    paths = ssl.get_default_verify_paths()
    by_variable = {paths.openssl_cafile_env: paths.cafile, paths.openssl_capath_env: paths.capath}
    for variable, path in by_variable.items():
        if path:
            os.environ.setdefault(variable, path)
