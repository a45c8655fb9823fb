"""What a Stripe account holds, and the rules that Saltgate relies on."""

import copy
from collections import defaultdict
from itertools import count

from stripe import params

ROUTES = []
DECLINES = {"0341": "card_declined", "3184": "authentication_required"}


class RefusalError(Exception):
    pass


class DeclineError(Exception):
    """Its argument is Stripe's error object."""


def route(method, path, params_type):
    def register(function):
        ROUTES.append((method, f"/v1/{path}".replace("{}", "([^/]+)"), params_type, function))
        return function

    return register


def require(condition, message):
    if not condition:
        raise RefusalError(message)


def require_chargeable(amount):
    require(50 <= amount < 10**8, "The amount must be from $0.50 to $999,999.99")


class Account:
    page_size = 3  # so that lists have several pages
    manages_payments = False  # for sessions that do not say
    banks_are_slow = False  # a charge is then "processing" until `end_charge`

    def __init__(self, clock, pages_url):
        self.clock, self.pages_url = clock, pages_url
        self.objects, self.events = defaultdict(dict), []
        self._serial = count(1)

    def all(self, kind, **fields):
        return [one for one in self.objects[kind].values() if fields.items() <= one.items()]

    def add(self, kind, prefix, **fields):
        made = {"id": f"{prefix}_{next(self._serial)}", "object": kind, "created": self._now, "metadata": {}}
        self.objects[kind][made["id"]] = made = made | fields
        return made

    def emit(self, event_type, subject):
        event = {"id": f"evt_{next(self._serial)}", "object": "event", "type": event_type, "livemode": False}
        self.events.append(event | {"data": {"object": copy.deepcopy(subject)}})

    # What payers, banks and the operator do.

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

    # The API.

    @route("POST", "customers", params.CustomerCreateParams)
    def create_customer(self, given):
        return self.add("customer", "cus", **given)

    @route("POST", "customers/{}", params.CustomerUpdateParams)
    def update_customer(self, given, customer_id):
        self.objects["customer"][customer_id] |= given
        return self.objects["customer"][customer_id]

    @route("GET", "customers/{}", params.CustomerRetrieveParams)
    def get_customer(self, _, customer_id):
        return self.objects["customer"][customer_id]

    @route("GET", "customers", params.CustomerListParams)
    def list_customers(self, given):
        return self._page("customer", given)

    @route("POST", "invoices", params.InvoiceCreateParams)
    def create_invoice(self, given):
        is_sent = given["collection_method"] == "send_invoice"
        require(is_sent == ("days_until_due" in given), "days_until_due goes with send_invoice")
        require(not is_sent or "email" in self.objects["customer"][given["customer"]], "Missing email")
        sums = dict.fromkeys(
            ["total", "amount_remaining", "pre_payment_credit_notes_amount", "attempt_count"], 0
        )
        return self.add("invoice", "in", status="draft", hosted_invoice_url=None, **sums, **given)

    @route("GET", "invoices", params.InvoiceListParams)
    def list_invoices(self, given):
        return self._page("invoice", given)

    @route("GET", "invoices/{}", params.InvoiceRetrieveParams)
    def get_invoice(self, _, invoice_id):
        return self.objects["invoice"][invoice_id]

    @route("DELETE", "invoices/{}", params.InvoiceDeleteParams)
    def delete_invoice(self, _, invoice_id):
        return self.objects["invoice"].pop(self._invoice(invoice_id, "draft")["id"])

    @route("POST", "invoices/{}/finalize", params.InvoiceFinalizeInvoiceParams)
    def finalize_invoice(self, given, invoice_id):
        invoice = self._invoice(invoice_id, "draft")
        require(invoice["currency"] != "kwd" or invoice["total"] % 10 == 0, "Must be a multiple of 10")
        invoice |= given | {"status": "open", "amount_remaining": invoice["total"]}
        invoice["hosted_invoice_url"] = f"{self.pages_url}/invoice/{invoice_id}"
        self.emit("invoice.finalized", invoice)
        return invoice

    @route("POST", "invoices/{}/void", params.InvoiceVoidInvoiceParams)
    def void_invoice(self, _, invoice_id):
        (invoice := self._invoice(invoice_id, "open"))["status"] = "void"
        self.emit("invoice.voided", invoice)
        return invoice

    @route("POST", "invoiceitems", params.InvoiceItemCreateParams)
    def create_item(self, given):
        invoice = self._invoice(given["invoice"], "draft")
        require(len(self.all("invoiceitem", invoice=invoice["id"])) < 250, "An invoice takes 250 items")
        require(
            (given["customer"], given["currency"]) == (invoice["customer"], invoice["currency"]), "Mismatch"
        )
        invoice["total"] += given["amount"]
        return self.add("invoiceitem", "ii", **given)

    @route("GET", "invoiceitems", params.InvoiceItemListParams)
    def list_items(self, given):
        return self._page("invoiceitem", given)

    @route("DELETE", "invoiceitems/{}", params.InvoiceItemDeleteParams)
    def delete_item(self, _, item_id):
        item = self.objects["invoiceitem"][item_id]
        self._invoice(item["invoice"], "draft")["total"] -= item["amount"]
        return self.objects["invoiceitem"].pop(item_id)

    @route("POST", "credit_notes", params.CreditNoteCreateParams)
    def create_credit_note(self, given):
        invoice = self._invoice(given["invoice"], "open")
        require(0 < given["amount"] <= invoice["amount_remaining"], "More than remains")
        invoice["pre_payment_credit_notes_amount"] += given["amount"]
        invoice["amount_remaining"] -= given["amount"]
        if not invoice["amount_remaining"]:
            invoice["status"] = "paid"
            self.emit("invoice.paid", invoice)
        return self.add("credit_note", "cn", **given)

    @route("POST", "checkout/sessions", params.checkout.SessionCreateParams)
    def create_session(self, given):
        require(1800 <= given["expires_at"] - self._now <= 86_400, "expires_at is out of range")
        state = {"status": "open", "payment_intent": None, "setup_intent": None}
        if given["mode"] == "setup":
            require(not given.keys() & {"line_items", "payment_intent_data"}, "Not in setup mode")
            require(given.keys() & {"currency", "allowed_payment_method_types"}, "Missing currency")
            state |= {"payment_status": "no_payment_required", "amount_total": None, "currency": None}
        else:
            [item] = given.pop("line_items")
            price = item["price_data"]
            require_chargeable(amount := price["unit_amount"] * item["quantity"])
            is_managed = given.get("managed_payments", {}).get("enabled", self.manages_payments)
            require(not is_managed or "tax_code" in price["product_data"], "The tax code is missing")
            state |= {"payment_status": "unpaid", "amount_total": amount, "currency": price["currency"]}
        session = self.add("checkout.session", "cs", total_details={"amount_tax": 0}, **state | given)
        session["url"] = f"{self.pages_url}/checkout.session/{session['id']}"
        return session

    @route("GET", "checkout/sessions/{}", params.checkout.SessionRetrieveParams)
    def get_session(self, given, session_id):
        session = self.objects["checkout.session"][session_id]
        if session["status"] == "open" and session["expires_at"] <= self._now:
            session["status"] = "expired"
        return session | {name: self.objects[name].get(session[name]) for name in given.get("expand", [])}

    @route("GET", "checkout/sessions", params.checkout.SessionListParams)
    def list_sessions(self, given):
        return self._page("checkout.session", given)

    @route("GET", "setup_intents/{}", params.SetupIntentRetrieveParams)
    def get_setup(self, _, setup_id):
        return self.objects["setup_intent"][setup_id]

    @route("GET", "payment_methods/{}", params.PaymentMethodRetrieveParams)
    def get_method(self, _, method_id):
        return self.objects["payment_method"][method_id]

    @route("POST", "payment_methods/{}/detach", params.PaymentMethodDetachParams)
    def detach_method(self, _, method_id):
        require((method := self.objects["payment_method"][method_id])["customer"], "It is not attached")
        method["customer"] = None
        self.emit("payment_method.detached", method)
        return method

    @route("POST", "payment_intents", params.PaymentIntentCreateParams)
    def create_intent(self, given):
        require_chargeable(given["amount"])
        require("off_session" not in given, "off_session goes with confirm")
        self._require_attached(given)
        return self.add("payment_intent", "pi", status="requires_confirmation", **given)

    @route("GET", "payment_intents", params.PaymentIntentListParams)
    def list_intents(self, given):
        return self._page("payment_intent", given)

    @route("GET", "payment_intents/{}", params.PaymentIntentRetrieveParams)
    def get_intent(self, _, intent_id):
        return self.objects["payment_intent"][intent_id]

    @route("POST", "payment_intents/{}/confirm", params.PaymentIntentConfirmParams)
    def confirm_intent(self, given, intent_id):
        payment = self.objects["payment_intent"][intent_id]
        require(payment["status"] == "requires_confirmation", f"Its status is {payment['status']}")
        self._require_attached(payment)
        payment["status"] = "processing" if given.get("off_session") else "requires_action"
        if payment["status"] == "processing" and not self.banks_are_slow:
            self.end_charge(payment)
        if error := payment.get("last_payment_error"):
            raise DeclineError(error)
        return payment

    @route("POST", "payment_intents/{}/cancel", params.PaymentIntentCancelParams)
    def cancel_intent(self, _, intent_id):
        payment = self.objects["payment_intent"][intent_id]
        require(payment["status"].startswith("requires_"), f"Its status is {payment['status']}")
        payment["status"] = "canceled"
        self.emit("payment_intent.canceled", payment)
        return payment

    @route("GET", "invoice_payments", params.InvoicePaymentListParams)
    def list_invoice_payments(self, given):
        return self._page("invoice_payment", {"payment_intent": given["payment"]["payment_intent"]})

    @route("GET", "refunds", params.RefundListParams)
    def list_refunds(self, given):
        return self._page("refund", given)

    @route("GET", "disputes", params.DisputeListParams)
    def list_disputes(self, given):
        return self._page("dispute", given)

    @property
    def _now(self):
        return int(self.clock().timestamp())

    def _require_attached(self, payment):
        owner = self.objects["payment_method"][payment["payment_method"]]["customer"]
        require(owner == payment["customer"], "The PaymentMethod is not attached to this customer")

    def _invoice(self, invoice_id, status):
        invoice = self.objects["invoice"][invoice_id]
        require(invoice["status"] == status, f"This invoice is {invoice['status']}, not {status}")
        return invoice

    def _page(self, kind, given):
        size, since = min(given.pop("limit", 10), self.page_size), given.pop("created", {"gte": 0})["gte"]
        after = given.pop("starting_after", None)
        found = [one for one in reversed(self.all(kind, **given)) if one["created"] >= since]
        rest = found[[one["id"] for one in found].index(after) + 1 :] if after else found
        return {"object": "list", "data": rest[:size], "has_more": len(rest) > size}
