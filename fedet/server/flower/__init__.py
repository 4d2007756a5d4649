"""All that adapts Flower's two families of strategy, legacy and Message, to one interface."""
