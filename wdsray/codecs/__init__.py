"""Bytes to values and back, with a module for each kind of media."""
