"""The front end: the APIs that clients speak, and the page."""
