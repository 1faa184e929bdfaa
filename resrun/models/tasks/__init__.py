"""What a model's scores mean. `Network.task` is the only way that other code learns it."""
