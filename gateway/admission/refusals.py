"""Turns the store's verdicts into errors and rate-limit headers."""

import math
from datetime import UTC, datetime

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.metering.budgets import Budget
from saltgate.gateway.admission.counters import Counters, scope_of
from saltgate.gateway.admission.operations import WINDOW_MS, Hold, Quota, Reading, Verdict, from_digits
from saltgate.gateway.errors import DO_NOT_RETRY, ApiError
from saltgate.gateway.rates import RateStatus, duration

_NEVER = datetime.max.replace(tzinfo=UTC)


class OutOfMoneyError(ApiError):
    def __init__(self, code: str, message: str, room: Amount, budgets: list[Budget]) -> None:
        super().__init__(402, code, message)
        self.room = room  # the most that could have been held
        self.budgets = budgets  # all that the request had to fit


class TokenRateError(ApiError):
    pass


def limits_unavailable() -> ApiError:
    return ApiError(503, "limits_unavailable", "Limits cannot be checked at the moment; try again shortly.")


def end_user_required() -> ApiError:
    message = (
        "This tenant gives each end user a budget, so a request must name its end user. Send a name as "
        "text in 'user' (Messages: 'metadata.user_id', Converse: 'requestMetadata.user'), or set "
        "'allow_no_end_user' in the default budget."
    )
    return ApiError(400, "end_user_required", message)


def too_many_end_users() -> ApiError:
    message = (
        "This tenant has as many end users as can be counted in a month, so this new end user's monthly "
        "budget cannot be checked. Give it a budget of its own, or wait for the next month."
    )
    return ApiError(402, "too_many_end_users", message)


def refusal(hold: Hold, verdict: Verdict, own: Counters, tokens_needed: int, *, may_shrink: bool) -> ApiError:
    """The error for a refused hold. Lack of money is named first, because waiting does not help there."""
    error = (
        money_refusal(hold, verdict, own, may_shrink=may_shrink)
        or _rate_refusal(hold, verdict, tokens_needed)
        or _busy(hold, verdict)
    )
    error.rates = rate_statuses(hold, verdict)
    return error


def rooms(hold: Hold, verdict: Verdict) -> dict[str, Amount]:
    """What each cap has left, apart from this hold."""
    return {
        cap.name: from_digits(cap.limit) - from_digits(committed)
        for cap, committed in zip(hold.caps, verdict.committed, strict=True)
    }


def money_refusal(hold: Hold, verdict: Verdict, own: Counters, *, may_shrink: bool) -> OutOfMoneyError | None:
    """Of the caps that are too small, names the one that stays so longest, so that `retry-after` is enough.

    A hold that `may_shrink` to what is left is kept back only by those with the least.
    """
    amount = from_digits(hold.amount)
    left = {name: max(room, Amount()) for name, room in rooms(hold, verdict).items() if room < amount}
    if not left:
        return None
    least = min(left.values())
    resets = {name: budget.resets_at for name, budget in own.budgets.items()}
    in_the_way = (name for name, room in left.items() if room == least or not may_shrink)
    name = max(in_the_way, key=lambda name: resets.get(name) or _NEVER)
    budget = own.budgets.get(name)
    message = (
        f"This request may cost up to {amount}, but only {left[name]} of this {_cap_noun(budget)} is left, "
        "after what its running requests may cost."
    )
    error = OutOfMoneyError(_cap_code(budget), message, least, list(own.budgets.values()))
    if resets_at := resets.get(name):
        error.headers = _retry_in(milliseconds(resets_at) - hold.admitted_ms)
    return error


def rate_statuses(hold: Hold, verdict: Verdict) -> list[RateStatus]:
    statuses, granted = [], verdict.decision == "granted"
    if hold.request_rates:
        statuses.append(_tightest("requests", hold.request_rates, verdict.requests, 1, granted))
    if hold.token_rates:
        statuses.append(_tightest("tokens", hold.token_rates, verdict.tokens, hold.tokens, granted))
    return statuses


def _tightest(unit: str, rates: list[Quota], readings: list[Reading], size: int, granted: bool) -> RateStatus:
    rate, reading = rates[0], readings[0]
    for index in range(1, len(rates)):
        if rates[index].limit - readings[index].used < rate.limit - reading.used:
            rate, reading = rates[index], readings[index]
    remaining = max(0, rate.limit - reading.used - granted * size)
    return RateStatus(unit, rate.limit, remaining, max(reading.reset_ms, WINDOW_MS * granted))


def _rate_refusal(hold: Hold, verdict: Verdict, tokens_needed: int) -> ApiError | None:
    pairs = list(zip(hold.request_rates + hold.token_rates, verdict.requests + verdict.tokens, strict=True))
    if not any(reading.wait_ms for _, reading in pairs):
        return None
    rate, reading = max(pairs, key=lambda pair: pair[1].wait_ms)
    over_tokens = any(one.wait_ms for one in verdict.tokens)
    kind = TokenRateError if over_tokens else ApiError
    if too_small := [one for one in hold.token_rates if one.limit < tokens_needed]:
        owner, model = scope_of(too_small[0])
        message = (
            f"The prompt has {tokens_needed} uncached tokens, and this {owner} "
            f"may use only {too_small[0].limit} a minute{_for(model)}; send a shorter one."
        )
        return kind(429, "rate_limit_exceeded", message, headers=_retry_in(WINDOW_MS) | DO_NOT_RETRY)
    message = _rate_message(rate, reading, tokens_needed if rate in hold.token_rates else None)
    return kind(429, "rate_limit_exceeded", message, headers=_retry_in(reading.wait_ms))


def _rate_message(rate: Quota, reading: Reading, tokens_needed: int | None) -> str:
    unit, needs = (
        ("requests", "")
        if tokens_needed is None
        else ("tokens", f", counting what its running requests may use, and the prompt needs {tokens_needed}")
    )
    owner, model = scope_of(rate)
    return (
        f"This {owner} has used {reading.used} of its {rate.limit} {unit} a minute{_for(model)}{needs}; "
        f"try again in {duration(reading.wait_ms)}."
    )


def _busy(hold: Hold, verdict: Verdict) -> ApiError:
    full = next(slot for slot, count in zip(hold.slots, verdict.running, strict=True) if count >= slot.limit)
    owner, model = scope_of(full)
    message = f"This {owner} is at its limit of {full.limit} concurrent requests{_for(model)}."
    return ApiError(429, "concurrency_limit_exceeded", message, headers=_retry_in(1000))


def _cap_code(budget: Budget | None) -> str:
    if budget is None:
        return "insufficient_credit"
    return "budget_exceeded" if budget.end_user is None else "end_user_budget_exceeded"


def _cap_noun(budget: Budget | None) -> str:
    if budget is None:
        return "tenant's credit"
    # Never an end user's name, since messages reach the log.
    owner = "end user" if budget.end_user is not None else "key" if budget.key_id else "tenant"
    return f"{owner}'s {budget.period} budget{_for(budget.model)}"


def _for(model: str | None) -> str:
    return f" for {model!r}" if model else ""


def _retry_in(wait_ms: int) -> dict[str, str]:
    return {"retry-after": str(math.ceil(wait_ms / 1000))}
