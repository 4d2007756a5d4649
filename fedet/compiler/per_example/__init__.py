"""DP-SGD's clipping: the step of one example, repeated over a batch, and its gradients' norms."""
