"""An agent and its parts. `front.Agent` is the public face; each of its features has a module here."""
