"""Measure and improve the adversarial robustness of vision models."""
