"""The report's figures for flow."""
