"""Making an int8 model from a float32 one and some images."""
