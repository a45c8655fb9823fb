"""The Stripe stand-in's Checkout, cards and payments, with the rules that Saltgate relies on."""

from stripe import params

from tests.support.stripe_routes import DeclineError, Routes, page, require

routes = Routes()


@routes.add("POST", "checkout/sessions", params.checkout.SessionCreateParams)
def create_session(account, given):
    require(1800 <= given["expires_at"] - account.now <= 86_400, "expires_at is out of range")
    state = {"status": "open", "payment_intent": None, "setup_intent": None}
    if given["mode"] == "setup":
        require(not given.keys() & {"line_items", "payment_intent_data"}, "Not in setup mode")
        require(given.keys() & {"currency", "allowed_payment_method_types"}, "Missing currency")
        state |= {"payment_status": "no_payment_required", "amount_total": None, "currency": None}
    else:
        [item] = given.pop("line_items")
        price = item["price_data"]
        _require_chargeable(amount := price["unit_amount"] * item["quantity"])
        is_managed = given.get("managed_payments", {}).get("enabled", account.manages_payments)
        require(not is_managed or "tax_code" in price["product_data"], "The tax code is missing")
        state |= {"payment_status": "unpaid", "amount_total": amount, "currency": price["currency"]}
    session = account.add("checkout.session", "cs", total_details={"amount_tax": 0}, **state | given)
    session["url"] = f"{account.pages_url}/checkout.session/{session['id']}"
    return session


@routes.add("GET", "checkout/sessions/{}", params.checkout.SessionRetrieveParams)
def get_session(account, given, session_id):
    session = account.objects["checkout.session"][session_id]
    if session["status"] == "open" and session["expires_at"] <= account.now:
        session["status"] = "expired"
    return session | {name: account.objects[name].get(session[name]) for name in given.get("expand", [])}


@routes.add("GET", "checkout/sessions", params.checkout.SessionListParams)
def list_sessions(account, given):
    return page(account, "checkout.session", given)


@routes.add("GET", "setup_intents/{}", params.SetupIntentRetrieveParams)
def get_setup(account, _, setup_id):
    return account.objects["setup_intent"][setup_id]


@routes.add("GET", "payment_methods/{}", params.PaymentMethodRetrieveParams)
def get_method(account, _, method_id):
    return account.objects["payment_method"][method_id]


@routes.add("POST", "payment_methods/{}/detach", params.PaymentMethodDetachParams)
def detach_method(account, _, method_id):
    require((method := account.objects["payment_method"][method_id])["customer"], "It is not attached")
    account.detach(method)
    return method


@routes.add("POST", "payment_intents", params.PaymentIntentCreateParams)
def create_intent(account, given):
    _require_chargeable(given["amount"])
    require("off_session" not in given, "off_session goes with confirm")
    _require_attached(account, given)
    return account.add("payment_intent", "pi", status="requires_confirmation", **given)


@routes.add("GET", "payment_intents", params.PaymentIntentListParams)
def list_intents(account, given):
    return page(account, "payment_intent", given)


@routes.add("GET", "payment_intents/{}", params.PaymentIntentRetrieveParams)
def get_intent(account, _, intent_id):
    return account.objects["payment_intent"][intent_id]


@routes.add("POST", "payment_intents/{}/confirm", params.PaymentIntentConfirmParams)
def confirm_intent(account, given, intent_id):
    payment = account.objects["payment_intent"][intent_id]
    require(payment["status"] == "requires_confirmation", f"Its status is {payment['status']}")
    _require_attached(account, payment)
    payment["status"] = "processing" if given.get("off_session") else "requires_action"
    if payment["status"] == "processing" and not account.banks_are_slow:
        account.end_charge(payment)
    if error := payment.get("last_payment_error"):
        raise DeclineError(error)
    return payment


@routes.add("POST", "payment_intents/{}/cancel", params.PaymentIntentCancelParams)
def cancel_intent(account, _, intent_id):
    payment = account.objects["payment_intent"][intent_id]
    require(payment["status"].startswith("requires_"), f"Its status is {payment['status']}")
    payment["status"] = "canceled"
    account.emit("payment_intent.canceled", payment)
    return payment


@routes.add("GET", "refunds", params.RefundListParams)
def list_refunds(account, given):
    return page(account, "refund", given)


@routes.add("GET", "disputes", params.DisputeListParams)
def list_disputes(account, given):
    return page(account, "dispute", given)


def _require_attached(account, payment):
    owner = account.objects["payment_method"][payment["payment_method"]]["customer"]
    require(owner == payment["customer"], "The PaymentMethod is not attached to this customer")


def _require_chargeable(amount):
    require(50 <= amount < 10**8, "The amount must be from $0.50 to $999,999.99")
