"""Writes shards on Ray: tasks encode samples, the driver cuts them, and a Datasink stores them."""
