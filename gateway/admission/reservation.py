from msgspec.structs import replace

from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.client import AdmissionClient


class Reservation:
    """One request's part of its tenant's reserved tokens. What it holds is counted as it is really used."""

    def __init__(self, link: AdmissionClient, hold: op.Hold) -> None:
        self._link = link
        self._hold = hold
        self._counted = 0

    def count_up_to(self, tokens: int) -> None:
        if (new := tokens - self._counted) > 0:
            self._counted, self._hold = tokens, replace(self._hold, tokens=max(0, self._hold.tokens - new))
            self._link.send(op.AddToRate(self._hold.token_rates[0].name, new, self._link.now_ms()))
            self._link.send(op.AmendTokens(self._hold))

    def release(self) -> None:
        self._link.send(op.Release(self._hold.id))
