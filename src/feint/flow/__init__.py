"""Optical flow: how far a small change to two frames can move the predicted motion."""
