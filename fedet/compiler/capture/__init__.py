"""Recording what a model, its loss and autograd compute."""
