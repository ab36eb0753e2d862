"""Model files. Each format has one importer, which knows only the builder and the layers."""
