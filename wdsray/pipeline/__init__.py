"""A pipeline as immutable, typed steps, and the planner that opens it."""
