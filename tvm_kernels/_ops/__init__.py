"""One file per family of operators, with their declarations."""
