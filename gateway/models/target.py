from msgspec import Struct

from saltgate.engine.grammar.source import Grammar
from saltgate.engine.text.chat import Json
from saltgate.engine.text.segments import NO_MEMORY, Memory
from saltgate.gateway.backends.interface import Rendered
from saltgate.gateway.models.member import Member
from saltgate.gateway.models.model import ServedModel


class Target(Struct, frozen=True):
    """A member, and a request's prompts as they are to be sent to it.

    `for_the_engine` has them as the model's engine renders them, which is how leases know them. `memory`
    is what the worker remembers of earlier prompts with their salt.
    """

    model: ServedModel
    member: Member
    prompts: list[Rendered]
    for_the_engine: list[Rendered] | None
    passed_fields: Json
    grammar: Grammar | None
    memory: Memory = NO_MEMORY
