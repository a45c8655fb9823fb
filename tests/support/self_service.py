"""A server of two workers that needs no operator, and the services on loopback that it works with."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness.programs import free_port
from saltgate.billing.core.clock import system_clock
from tests.support.mail import Mailbox, running_mailbox
from tests.support.server import Server, serve_upstream
from tests.support.stripe_server import KEY, WEBHOOK_SECRET, StripeServer, running_stripe
from tests.support.upstream import running_upstream


@dataclass
class SelfService:
    server: Server
    upstream: object
    stripe: StripeServer
    mailbox: Mailbox


@contextmanager
def running_self_service(folder, database_url, redis_url, *, clock=system_clock, env=None, **options):
    """`clock` is Stripe's. Loopback is a trusted proxy, so that a test can have a network of its own."""
    with ExitStack() as stack:
        upstream = stack.enter_context(running_upstream())
        stripe = stack.enter_context(running_stripe(clock))
        mailbox, port = stack.enter_context(running_mailbox()), free_port()
        arguments = [
            *("--port", port, "--workers", 2, "--database-url", database_url, "--redis-url", redis_url),
            *("--trusted-proxy", "127.0.0.1", "--allow-private-network", "127.0.0.1"),
            *("--stripe-url", stripe.url),
            *("--smtp-url", mailbox.url, "--public-url", f"http://127.0.0.1:{port}"),
            *("--sign-up", "open"),
        ]
        secrets = {"SALTGATE_STRIPE_KEY": KEY, "SALTGATE_STRIPE_WEBHOOK_SECRET": WEBHOOK_SECRET}
        with serve_upstream(folder, upstream, *arguments, env=secrets | (env or {}), **options) as server:
            yield SelfService(server, upstream, stripe, mailbox)
            assert [word for word in ("Traceback", *secrets.values()) if word in server.output] == []
