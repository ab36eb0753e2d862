"""From a command's arguments to recordings and features, each with an id."""
