"""Secure aggregation and differential privacy on named tensors, for both sides."""
