"""What `verify` and `--reference` measure against."""
