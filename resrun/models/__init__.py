"""Models as data: their families, tasks and file formats. Nothing here runs one."""
