"""Lists, reads, caches and writes files, wherever they are."""
