"""Crops that are fused with decoding.

A transform (`transforms`) chooses a region of an image. `render` decodes that region, and `resize`
scales it. `cropper` makes a field's decoder of one or more transforms.
"""
