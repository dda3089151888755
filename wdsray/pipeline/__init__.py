"""What the fluent API describes, and the planner that turns it into work for Ray tasks."""
