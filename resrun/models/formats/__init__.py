"""Reading and writing models' files. `table` has a row for each format."""
