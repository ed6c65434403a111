"""Attacking and judging, for any task."""
