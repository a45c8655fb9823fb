"""A stand-in for Stripe on loopback, with idempotency keys that expire and faults on demand."""

import hmac
import json
import re
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import stripe_charging, stripe_invoicing
from tests.support.stripe_account import Account
from tests.support.stripe_params import WrongParameterError, read_params
from tests.support.stripe_routes import DeclineError, RefusalError

ROUTES = [*stripe_invoicing.routes, *stripe_charging.routes]
KEY, WEBHOOK_SECRET = "sk_test_standin", "whsec_standin"
FAULTS = "dropped before", "dropped after", "429", "500 before", "500 after"


def signed(event, secret=WEBHOOK_SECRET, age=0):
    body, moment = json.dumps(event).encode(), int(time.time()) - age
    return body, f"t={moment},v1={hmac.digest(secret.encode(), f'{moment}.'.encode() + body, 'sha256').hex()}"


def _error(status, message):
    kind = "api_error" if status == 500 else "invalid_request_error"
    return status, {
        "error": {"type": kind, "message": message, "code": "resource_missing" if status == 404 else None}
    }


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, _, query = self.path.partition("?")
        form = self.rfile.read(int(self.headers.get("content-length", 0))).decode() or query
        if path.startswith("/pay/"):
            self._payment_page(*path.split("/")[2:])
            return
        with self.server.lock:
            reply = self.server.reply(self.command, path, form, self.headers)
        if reply:
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(json.dumps(reply[1]).encode())

    def _payment_page(self, kind, object_id):
        """What a payer sees of an invoice or a Checkout Session. Sending its form pays."""
        account = self.server.account
        with self.server.lock:
            subject = account.objects[kind][object_id]
            if self.command == "POST":
                (account.pay if kind == "invoice" else account.check_out)(subject)
        units = subject["amount_remaining" if kind == "invoice" else "amount_total"]
        self.send_response(303 if self.command == "POST" else 200)
        self.send_header("location", subject.get("success_url", self.path))
        self.send_header("content-type", "text/html")
        self.end_headers()
        label = "Save card" if units is None else f"Pay {units}"
        self.wfile.write(
            f'<link rel="icon" href="data:,"><form method="post"><button>{label}</button>'.encode()
        )

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class StripeServer(ThreadingHTTPServer):
    """`fault(method, path)` returns one of FAULTS, or None. `mistakes` are malformed requests."""

    def __init__(self, clock):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.account, self.lock, self.mistakes = Account(clock, f"{self.url}/pay"), threading.Lock(), []
        self.fault = lambda _method, _path: None
        self._remembered = {}

    def reply(self, method, path, form, headers):
        if headers["authorization"] != f"Bearer {KEY}":
            return _error(401, "Invalid API key")
        if "x-stripe-client-telemetry" in headers:
            self.mistakes.append("telemetry")
        fault, key, now = self.fault(method, path), headers["idempotency-key"], self.account.clock()
        if fault in ("dropped before", "429"):
            return _error(429, "Too many requests") if fault == "429" else None
        since, request, reply = self._remembered.get(key, (None, None, None))
        if not (key and since and now - since < timedelta(hours=24)):
            request, reply = (
                (path, form),
                None if fault == "500 before" else self._carry_out(method, path, form),
            )
            reply = _error(500, "Something went wrong") if fault and "500" in fault else reply
            self._remembered[key] = now, request, reply  # failures too, as Stripe does
        if request != (path, form):
            self.mistakes.append(f"the key of {request} was used for {path, form}")
        return None if fault == "dropped after" else reply

    def _carry_out(self, method, path, form):
        for its_method, pattern, params_type, function in ROUTES:
            if its_method == method and (parts := re.fullmatch(pattern, path)):
                try:
                    result = function(self.account, read_params(form, params_type), *parts.groups())
                    return 200, json.loads(json.dumps(result)) | {"url": result.get("url", path)}
                except RefusalError as error:
                    return _error(400, str(error))
                except DeclineError as error:
                    return 402, {"error": error.args[0]}
                except KeyError as error:
                    return _error(404, f"No such object: {error}")
                except WrongParameterError as error:
                    self.mistakes.append(f"{path}: {error}")
                    return _error(400, str(error))
        self.mistakes.append(f"{method} {path}")
        return _error(404, "No such route")


@contextmanager
def running_stripe(clock):
    with StripeServer(clock) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert server.mistakes == []
