"""The report's figures for trackers."""
