"""The graph that the compiler works on, and tensors whose layout it is free to choose."""
