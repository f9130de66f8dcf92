"""The OpenAI-style front end."""
