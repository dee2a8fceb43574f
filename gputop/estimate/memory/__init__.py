"""How much memory a model needs before it has run, and what would make it fit."""
