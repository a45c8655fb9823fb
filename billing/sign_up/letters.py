"""The mails of sign-up. None to an unverified address has any text that a stranger typed."""

from saltgate.billing.mail.schemas import Button, Letter
from saltgate.billing.sign_up.schemas import SignUp


def verification(service: str, hours: int) -> Letter:
    return Letter(
        f"Confirm your address for {service}",
        [f"Somebody asked to sign up for {service} with this address. If it was you, go on from here."],
        Button("Confirm and go on", "/sign-up"),
        footnote=f"The link works once, for {hours} hours. If it was not you, no account is made.",
    )


def application(sign_up: SignUp, plan: str | None) -> Letter:
    facts = {"Address": sign_up.email, "Name": sign_up.name, "Plan": plan, "Purpose": sign_up.purpose}
    return Letter(
        f"{sign_up.email} waits for approval",
        ["Somebody has asked for an account. The address is verified; the rest is in their own words."],
        Button("Approve or decline", "/sign-ups"),
        [(label, text) for label, text in facts.items() if text],
    )


def approval(service: str, sign_up: SignUp, days: int) -> Letter:
    return Letter(
        f"Your account with {service} is approved",
        [f"The account for {sign_up.name} is approved. Choose a password to open it and get your API key."],
        Button("Choose a password", "/sign-up"),
        footnote=f"The link works once, for {days} days.",
    )


def refusal(service: str, sign_up: SignUp, reason: str | None) -> Letter:
    said = f"{service} has declined your request for an account for {sign_up.name}."
    return Letter(f"Your request to {service} was declined", [said, *(reason or "").splitlines()])
