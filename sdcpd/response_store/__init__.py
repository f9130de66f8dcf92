"""The stored responses of /v1/responses, as files in the state folder."""
