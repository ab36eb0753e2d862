"""What `verify`, `bench` and `--reference` measure against."""
