"""Replies that tenants asked to have stored. What is in them is the gateway's business."""
