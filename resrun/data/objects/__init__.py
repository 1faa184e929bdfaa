"""Labelled images from Python objects. Neither pandas nor datasets is imported: an object of theirs brings its own.

`kinds` tells what an object is, and gives its `Rows`. `reading` makes a table of those, which then takes the same
steps as a list.
"""
