"""The settings of `saltgate serve` that say who may sign up."""

import click

from saltgate.billing.core.urls import DOMAIN
from saltgate.billing.sign_up.config import SignUpConfig, SignUpMode
from saltgate.gateway.cli.settings import choice_of, setting, together

sign_up_settings = together(
    setting(
        "--sign-up",
        type=choice_of(SignUpMode),
        default=SignUpConfig.mode,
        help="Whether strangers get an account by themselves, or once you approve. It needs --smtp-url.",
    ),
    setting(
        "--sign-up-domain",
        multiple=True,
        metavar="DOMAIN",
        help="A domain whose addresses may sign up. Repeatable.",
        show_default="any",
    ),
)


def sign_up_config(mode: SignUpMode, given: tuple[str, ...], *, has_mail: bool) -> SignUpConfig:
    if mode != "off" and not has_mail:
        raise click.UsageError(f"--sign-up {mode} needs --smtp-url and --public-url, to verify addresses")
    domains = tuple(one.strip().lower().removeprefix("@") for one in given)
    for domain in domains:
        if not DOMAIN.fullmatch(domain):
            raise click.UsageError(f"--sign-up-domain takes one domain such as example.com, not {domain!r}")
    return SignUpConfig(mode, domains)
