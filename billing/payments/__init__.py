"""Collection through Stripe.

No step trusts what an earlier one reported: each reads what Stripe holds now, and makes up the difference.
So a lost reply, a repeated webhook or an expired idempotency key changes nothing.
"""
