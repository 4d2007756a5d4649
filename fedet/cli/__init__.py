"""The ``fedet`` command."""
