"""A controller in a loop that the library does not own."""
