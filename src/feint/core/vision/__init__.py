"""Boxes, preprocessing and label maps."""
