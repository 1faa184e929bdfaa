"""Fitting a model to labelled images, and scoring it."""
