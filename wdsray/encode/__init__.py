"""Values in, bytes out: what `write` and `reshard` store."""
