"""From a spec to an image: a chain of layers, each cached in the engine under its key."""
