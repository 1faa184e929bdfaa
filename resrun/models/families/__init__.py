"""Families of networks. `table` has a row for each."""
