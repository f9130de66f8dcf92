"""The fields, checks and shapes of reply that several APIs share."""
