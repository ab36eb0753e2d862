"""Pictures of streams and of models."""
