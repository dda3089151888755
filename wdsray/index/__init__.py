"""The index of a set of shards: built once, cached, and asked by row. No Ray, no torch."""
