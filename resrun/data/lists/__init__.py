"""Images and their labels, from lists and class folders."""
