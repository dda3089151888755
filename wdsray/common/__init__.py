"""Small helpers that know nothing of shards or plans."""
