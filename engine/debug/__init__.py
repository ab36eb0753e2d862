"""Looking inside a graph while it runs."""
