"""From a manifest to one graph for each native rate."""
