"""Plain Ray tasks and actors. Only `session` can be imported without importing Ray."""
