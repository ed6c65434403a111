"""Proofs of robustness: bound propagation, branch and bound, and randomised smoothing."""
