"""Writes shards: samples become tar entries, one process cuts them, and each cut is stored."""
