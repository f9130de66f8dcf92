"""SDCP's messages and rules. Nothing here does I/O, reads a clock or draws randomness."""
