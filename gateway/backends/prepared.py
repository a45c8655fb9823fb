"""A prompt that is rendered for our own engine, with what its sampling settings come to."""

from saltgate.engine.core.preparation import Preparation
from saltgate.gateway.backends.interface import Rendered

_NOTHING_ASKED = Preparation()


class Prepared(Rendered, frozen=True, kw_only=True):
    preparation: Preparation


def preparation_of(rendered: Rendered) -> Preparation:
    return rendered.preparation if isinstance(rendered, Prepared) else _NOTHING_ASKED
