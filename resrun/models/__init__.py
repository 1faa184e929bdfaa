"""The known networks, where their weights come from, and the `Model` that runs them."""
