"""Images and their labels. Nothing here knows of networks."""
