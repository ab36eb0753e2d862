"""Quantising a pipeline, and comparing its results with those of float."""
