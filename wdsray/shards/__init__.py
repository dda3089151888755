"""Where shards are and what lies in them. Nothing here imports Ray or torch."""
