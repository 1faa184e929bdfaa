"""A model that is ready to run (`Session`), and images in, results out (`Predictor`)."""
