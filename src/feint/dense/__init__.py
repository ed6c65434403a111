"""What detection and segmentation share: one photo at a time, scored by pooling over photos."""
