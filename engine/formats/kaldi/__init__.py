"""Kaldi's files: nnet1 and nnet3 networks, priors, and matrices."""
