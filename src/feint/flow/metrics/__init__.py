"""Measures of flow, and their summary."""
