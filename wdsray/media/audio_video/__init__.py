"""Recordings and videos, whole or by segment."""
