"""The prefix cache's side in `serve`: the index, and the policy for both tiers."""
