"""/v1/responses: its requests and events, stored responses, and those in the background."""
