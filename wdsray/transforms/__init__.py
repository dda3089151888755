"""What happens to samples once they are fetched: content steps, fused crops and collation."""
