"""Image classifiers: their models, data, attacks and measures."""
