"""nnet1: a list of components, each feeding the next."""
