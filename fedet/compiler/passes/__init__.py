"""Rewrites of a whole graph, once it has been traced."""
