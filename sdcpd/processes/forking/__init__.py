"""Runs work on users' input in forked children, whose death costs one request and no more."""
