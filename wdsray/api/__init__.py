"""`Samples`, `Batches`, `read`, `mix` and `write`. They check arguments and do no work."""
