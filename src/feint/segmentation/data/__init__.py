"""Reading images with masks."""
