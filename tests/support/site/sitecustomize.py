"""Python runs this in each of the hundreds of processes that the tests start."""

import gc

# Most of their time goes into imports, which the collector slows down by a tenth.
gc.set_threshold(50_000)
