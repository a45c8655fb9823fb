"""The processes of `saltgate serve`: the supervisor, and the HTTP worker under it."""
