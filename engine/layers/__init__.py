"""The layers that model formats have in common, lowered to the builder's few operations."""
