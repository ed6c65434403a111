"""Classifiers and their loaders."""
