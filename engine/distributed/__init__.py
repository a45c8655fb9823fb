"""One model on several devices, and blocks between engines."""
