"""Which samples form which batch, in what order. Arrays in, arrays out; no I/O."""
