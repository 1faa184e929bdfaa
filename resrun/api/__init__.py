"""Python's public front. It checks arguments and calls the packages below."""
