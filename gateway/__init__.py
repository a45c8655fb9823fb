"""The HTTP server and the `saltgate` command."""
