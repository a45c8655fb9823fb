"""The one request path: render, admit, execute, settle. It begins in pipeline.py."""
