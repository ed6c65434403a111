"""Readers and writers of sequences."""
