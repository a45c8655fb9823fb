"""SQLAlchemy compiles a statement once for each engine, and each test and each command has new engines."""

from sqlalchemy import Engine, event
from sqlalchemy.util import LRUCache


class _ByKindOfDialect(LRUCache):
    """SQLAlchemy's keys begin with the engine's own instance of its dialect."""

    def get(self, key):
        return super().get((type(key[0]), *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((type(key[0]), *key[1:]), compiled)


def share_compiled_statements():
    cache = _ByKindOfDialect(5000)
    event.listen(Engine, "engine_connect", lambda one: one.execution_options(compiled_cache=cache))
