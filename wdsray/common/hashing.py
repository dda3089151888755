"""Digests of text. States and write jobs store them, so the hash must never change."""

import hashlib


def digest(text: str, size: int = 16) -> str:
    """A hash of `size` bytes, in hexadecimal."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()
