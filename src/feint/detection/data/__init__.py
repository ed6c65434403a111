"""Reading images with boxes."""
