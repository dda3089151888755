"""Where the work runs: in this machine's process pool, or in Ray tasks if a Ray is running.

Both offer `submit(function, *args) -> Future`. The function gets the pool's state first, which is
sent to each worker once. A worker that dies fails its future with `WorkerDied`.
"""
