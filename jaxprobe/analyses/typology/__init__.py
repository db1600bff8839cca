"""The analyses of Choenni & Shutova 2022."""
