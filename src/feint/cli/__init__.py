"""The command line. It parses, calls the Python interface and prints; torch loads only when needed."""

from feint.cli.commands import main

__all__ = ["main"]
