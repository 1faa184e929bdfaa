"""Finding, decoding and resizing images, and reading lists of them."""
