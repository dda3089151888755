"""Carries plans out on Ray. The only user of Ray Data."""
