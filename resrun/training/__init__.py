"""Fitting a model to labelled images."""
