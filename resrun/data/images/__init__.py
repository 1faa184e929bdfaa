"""Finding, decoding, resizing and augmenting images."""
