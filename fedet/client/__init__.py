"""A client: its round, which knows nothing of Flower, and the Flower app that serves it."""
