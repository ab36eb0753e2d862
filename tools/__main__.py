"""`python -m voxloom.tools`."""

from voxloom.tools.main import main

main()
