"""One file per family of operators: the declaration, and the function that users call."""
