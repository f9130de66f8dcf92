"""The user's settings, and the models that they name. Commands and `serve` read them."""
