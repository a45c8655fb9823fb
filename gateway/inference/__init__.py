"""The one request path: render, admit, generate, settle."""
