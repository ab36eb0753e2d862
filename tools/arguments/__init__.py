"""What the commands' arguments and options stand for."""
