"""Labelled images, from lists and folders. Each step settles its question or refuses.

1. `table` parses a list into a rectangular table.
2. `roles` gives each of its `columns` a role.
3. `layouts` finds which of a folder's subfolders and lists give each split.
4. `checks` and `survey.refuse_unused` check the result, which is a `Dataset`.
"""
