"""Pipeline parallelism: a model's layers in stages, each of which is a process with its own ranks.

The engine's own process is the last stage. It embeds a step's tokens and sends them round the ring of the
earlier stages, so the logits never cross a link.
"""
