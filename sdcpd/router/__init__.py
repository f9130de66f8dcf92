"""The role that admits requests, assigns drafters and recovers sessions."""
