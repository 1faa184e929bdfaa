"""Turns a graph into a plan of kernel calls over one arena, and runs it."""
