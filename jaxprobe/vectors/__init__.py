"""The one store of vectors: on the devices, with a cache on disk behind it."""
