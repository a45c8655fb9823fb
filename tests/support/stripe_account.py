"""What a Stripe account holds, and what payers, banks and the operator do to it."""

import copy
from collections import defaultdict
from itertools import count

DECLINES = {"0341": "card_declined", "3184": "authentication_required"}


class Account:
    page_size = 3  # so that lists have several pages
    manages_payments = False  # for sessions that do not say
    banks_are_slow = False  # a charge is then "processing" until `end_charge`

    def __init__(self, clock, pages_url):
        self.clock, self.pages_url = clock, pages_url
        self.objects, self.events = defaultdict(dict), []
        self._serial = count(1)

    @property
    def now(self):
        return int(self.clock().timestamp())

    def all(self, kind, **fields):
        return [one for one in self.objects[kind].values() if fields.items() <= one.items()]

    def add(self, kind, prefix, **fields):
        made = {"id": f"{prefix}_{next(self._serial)}", "object": kind, "created": self.now, "metadata": {}}
        self.objects[kind][made["id"]] = made = made | fields
        return made

    def emit(self, event_type, subject):
        event = {"id": f"evt_{next(self._serial)}", "object": "event", "type": event_type, "livemode": False}
        self.events.append(event | {"data": {"object": copy.deepcopy(subject)}})

    def pay(self, invoice):
        payment = self.add(
            "payment_intent", "pi", amount=invoice["amount_remaining"], currency=invoice["currency"]
        )
        self.add("invoice_payment", "inpay", invoice=invoice["id"], payment_intent=payment["id"])
        assert invoice["status"] == "open"
        invoice |= {"status": "paid", "amount_remaining": 0}
        self.emit("invoice.paid", invoice)
        self.emit("invoice.payment_succeeded", invoice)
        return payment

    def decline(self, invoice):
        invoice["attempt_count"] += 1
        self.emit("invoice.payment_failed", invoice)

    def check_out(self, session, *, delayed=False, last4="4242"):
        if session["mode"] == "setup":
            payment = self.add("setup_intent", "seti", status="succeeded")
        else:
            terms = {
                "amount": session["amount_total"],
                "currency": session["currency"],
                "status": "processing",
            }
            payment = self.add("payment_intent", "pi", customer=session["customer"], **terms)
            if not delayed:
                session["payment_status"], payment["status"] = "paid", "succeeded"
        session |= {"status": "complete", payment["object"]: payment["id"]}
        is_saved = session["mode"] == "setup" or "setup_future_usage" in session.get(
            "payment_intent_data", {}
        )
        card = {"brand": "visa", "last4": last4, "exp_month": 12, "exp_year": 2034}
        owner = session["customer"] if is_saved else None
        payment["payment_method"] = self.add("payment_method", "pm", card=card, customer=owner)["id"]
        self.emit("checkout.session.completed", session)
        return payment

    def end_charge(self, payment):
        """The bank's answer, which goes by the card's last digits, as with Stripe's test cards."""
        code = DECLINES.get(self.objects["payment_method"][payment["payment_method"]]["card"]["last4"])
        error = code and {"type": "card_error", "code": code, "message": "Your card was declined."}
        payment |= {"status": "succeeded", "last_payment_error": error}
        if error:
            payment |= {"status": "requires_payment_method", "payment_method": None}
        self.emit(f"payment_intent.{'payment_failed' if error else 'succeeded'}", payment)

    def end_debit(self, session, *, paid):
        payment = self.objects["payment_intent"][session["payment_intent"]]
        payment["status"] = "succeeded" if paid else "requires_payment_method"
        session["payment_status"] = "paid" if paid else "unpaid"
        self.emit(f"checkout.session.async_payment_{'succeeded' if paid else 'failed'}", session)

    def detach(self, method):
        method["customer"] = None
        self.emit("payment_method.detached", method)

    def refund(self, payment, amount):
        terms = {"payment_intent": payment["id"], "currency": payment["currency"]}
        refund = self.add("refund", "re", amount=amount, status="succeeded", **terms)
        self.emit("refund.created", refund)
        self.emit("charge.refunded", {"id": "ch_1", "object": "charge", **terms})
        return refund

    def dispute(self, payment):
        terms = {
            "payment_intent": payment["id"],
            "currency": payment["currency"],
            "amount": payment["amount"],
        }
        dispute = self.add("dispute", "dp", status="needs_response", balance_transactions=[], **terms)
        self.emit("charge.dispute.created", dispute)
        return dispute

    def move_disputed_funds(self, dispute, sign, amount=None, rate=None):
        settled = round((amount or dispute["amount"]) * (rate or 1))
        dispute["balance_transactions"].append({"amount": sign * settled, "exchange_rate": rate})
        self.emit(f"charge.dispute.funds_{'withdrawn' if sign < 0 else 'reinstated'}", dispute)
