"""The index of a set of shards: built once, cached, and read by row. No Ray, no torch.

`catalog.Catalog` is the way in. It opens each shard's `shard_index` and `column_parts` through
`index_files`, which finds them in the `folder` or has the `indexer` build them. With `counts`,
`counted.CountedCatalog` does so shard by shard, as their turns come.
"""
