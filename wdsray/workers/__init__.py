"""Where the work runs: this machine's process pool, or Ray tasks."""
