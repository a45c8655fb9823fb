"""The engine as a supervised process behind a local socket."""
