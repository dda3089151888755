"""What the command line and the jobs do, as functions."""
