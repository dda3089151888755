"""Goes on from a saved state after the pipeline has changed.

A state holds no list of what was delivered. It holds an outline of each plan that the run has
followed, and where it left that plan. Replaying these tells which samples each source still owes
to its current pass, and the new plan begins with those.
"""
