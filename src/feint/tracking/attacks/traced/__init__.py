"""Gradients through a tracker as its author wrote it: crops in cv2, `no_grad`, and NumPy decoding."""
