"""Lists, reads, caches and writes files, wherever they are.

`access.Storage` is the way in, and `ranges.fetch` reads members through it. It picks a `Store` for
each URL: one of `disk`, `pipe`, `web`, `cloud` or `filesystems`. A store makes single tries, and
`retry` decides whether to try again. Remote bytes are kept in `cache`.
"""
