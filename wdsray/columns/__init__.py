"""The columns of a `read`: stored, joined, attached, computed, or cut into pieces."""
