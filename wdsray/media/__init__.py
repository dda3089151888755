"""Codecs, crops and the C extensions."""
