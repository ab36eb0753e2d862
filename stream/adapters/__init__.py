"""Drop-ins for other projects' interfaces: one module for each."""
