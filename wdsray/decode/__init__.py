"""Bytes in, values out: codecs, image transforms, content steps and collation."""
