"""From a body of ops to the graph of one step."""
