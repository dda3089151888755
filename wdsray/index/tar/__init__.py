"""The tar format: from a shard's bytes to its index."""
