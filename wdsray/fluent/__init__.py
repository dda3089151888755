"""The methods of `Samples` and `Batches`, by topic. They check arguments and do no work."""
