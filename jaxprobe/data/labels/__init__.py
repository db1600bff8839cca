"""Facts about whole languages: features, families and places."""
