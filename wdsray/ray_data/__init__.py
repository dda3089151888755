"""Runs the reader and the writer on Ray. The only user of Ray Data."""
