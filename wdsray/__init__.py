"""WebDataset tar shards on Ray Data and Ray Train."""
