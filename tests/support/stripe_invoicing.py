"""The Stripe stand-in's customers and invoices, with the rules that Saltgate relies on."""

from stripe import params

from tests.support.stripe_routes import Routes, page, require

routes = Routes()


@routes.add("POST", "customers", params.CustomerCreateParams)
def create_customer(account, given):
    return account.add("customer", "cus", **given)


@routes.add("POST", "customers/{}", params.CustomerUpdateParams)
def update_customer(account, given, customer_id):
    account.objects["customer"][customer_id] |= given
    return account.objects["customer"][customer_id]


@routes.add("GET", "customers/{}", params.CustomerRetrieveParams)
def get_customer(account, _, customer_id):
    return account.objects["customer"][customer_id]


@routes.add("GET", "customers", params.CustomerListParams)
def list_customers(account, given):
    return page(account, "customer", given)


@routes.add("POST", "invoices", params.InvoiceCreateParams)
def create_invoice(account, given):
    is_sent = given["collection_method"] == "send_invoice"
    require(is_sent == ("days_until_due" in given), "days_until_due goes with send_invoice")
    require(not is_sent or "email" in account.objects["customer"][given["customer"]], "Missing email")
    sums = dict.fromkeys(["total", "amount_remaining", "pre_payment_credit_notes_amount", "attempt_count"], 0)
    return account.add("invoice", "in", status="draft", hosted_invoice_url=None, **sums, **given)


@routes.add("GET", "invoices", params.InvoiceListParams)
def list_invoices(account, given):
    return page(account, "invoice", given)


@routes.add("GET", "invoices/{}", params.InvoiceRetrieveParams)
def get_invoice(account, _, invoice_id):
    return account.objects["invoice"][invoice_id]


@routes.add("DELETE", "invoices/{}", params.InvoiceDeleteParams)
def delete_invoice(account, _, invoice_id):
    return account.objects["invoice"].pop(_invoice(account, invoice_id, "draft")["id"])


@routes.add("POST", "invoices/{}/finalize", params.InvoiceFinalizeInvoiceParams)
def finalize_invoice(account, given, invoice_id):
    invoice = _invoice(account, invoice_id, "draft")
    require(invoice["currency"] != "kwd" or invoice["total"] % 10 == 0, "Must be a multiple of 10")
    invoice |= given | {"status": "open", "amount_remaining": invoice["total"]}
    invoice["hosted_invoice_url"] = f"{account.pages_url}/invoice/{invoice_id}"
    account.emit("invoice.finalized", invoice)
    return invoice


@routes.add("POST", "invoices/{}/void", params.InvoiceVoidInvoiceParams)
def void_invoice(account, _, invoice_id):
    (invoice := _invoice(account, invoice_id, "open"))["status"] = "void"
    account.emit("invoice.voided", invoice)
    return invoice


@routes.add("POST", "invoiceitems", params.InvoiceItemCreateParams)
def create_item(account, given):
    invoice = _invoice(account, given["invoice"], "draft")
    require(len(account.all("invoiceitem", invoice=invoice["id"])) < 250, "An invoice takes 250 items")
    require((given["customer"], given["currency"]) == (invoice["customer"], invoice["currency"]), "Mismatch")
    invoice["total"] += given["amount"]
    return account.add("invoiceitem", "ii", **given)


@routes.add("GET", "invoiceitems", params.InvoiceItemListParams)
def list_items(account, given):
    return page(account, "invoiceitem", given)


@routes.add("DELETE", "invoiceitems/{}", params.InvoiceItemDeleteParams)
def delete_item(account, _, item_id):
    item = account.objects["invoiceitem"][item_id]
    _invoice(account, item["invoice"], "draft")["total"] -= item["amount"]
    return account.objects["invoiceitem"].pop(item_id)


@routes.add("POST", "credit_notes", params.CreditNoteCreateParams)
def create_credit_note(account, given):
    invoice = _invoice(account, given["invoice"], "open")
    require(0 < given["amount"] <= invoice["amount_remaining"], "More than remains")
    invoice["pre_payment_credit_notes_amount"] += given["amount"]
    invoice["amount_remaining"] -= given["amount"]
    if not invoice["amount_remaining"]:
        invoice["status"] = "paid"
        account.emit("invoice.paid", invoice)
    return account.add("credit_note", "cn", **given)


@routes.add("GET", "invoice_payments", params.InvoicePaymentListParams)
def list_invoice_payments(account, given):
    return page(account, "invoice_payment", {"payment_intent": given["payment"]["payment_intent"]})


def _invoice(account, invoice_id, status):
    invoice = account.objects["invoice"][invoice_id]
    require(invoice["status"] == status, f"This invoice is {invoice['status']}, not {status}")
    return invoice
