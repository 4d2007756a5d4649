"""The Flower app of the tests that share a SuperLink."""
