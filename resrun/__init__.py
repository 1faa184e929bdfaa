"""Classify images and train ResNet and ResNeXt models on ordinary CPUs."""

__version__ = "0.1.0"
