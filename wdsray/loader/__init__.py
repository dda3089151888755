"""One rank's batches, epoch after epoch: its position, its prefetching and its device."""
