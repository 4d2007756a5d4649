"""From graphs to the bytes of a .pte file."""
