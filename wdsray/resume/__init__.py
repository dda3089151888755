"""Saved states, and going on from one after the pipeline has changed.

A state holds no list of what was delivered. It holds an outline of each plan that the run has
followed, and where it left that plan. Replaying these tells which samples remain in each source's
current pass, and the new plan begins with those.
"""
