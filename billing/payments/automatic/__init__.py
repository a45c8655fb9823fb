"""Automatic top-up: a prepaid tenant's saved card is charged when what it has left to spend runs low.

Only `cards` and `charging` talk to Stripe. Every change is made under the tenant's row lock.
"""
