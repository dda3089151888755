"""Finds the step that has left an epoch with nothing."""

from __future__ import annotations

from wdsray.plan.order import Order


def why_empty(order: Order, epoch: int) -> str:
    """A clause that names the first step to give nothing, and what it was given."""
    step = ""
    while True:
        step = order.step.text if order.step else step
        given = [parent for parent in order.inputs if parent.length(epoch, 1)]
        if given or not order.inputs:
            break
        order = order.inputs[0]
    if not given:
        return "the shards hold no sample"
    if any(parent.traits.endless for parent in given):
        return f"{step} gives nothing"
    count = sum(parent.length(epoch) for parent in given)
    return f"{step} leaves none of {count:,} {'batches' if given[0].traits.batched else 'samples'}"
