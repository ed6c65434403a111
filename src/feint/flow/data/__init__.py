"""Readers and writers of frame pairs."""
