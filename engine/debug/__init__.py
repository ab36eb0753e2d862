"""This package looks inside a graph while it runs."""
