"""With groups held out: whether an encoder knows a feature beyond ancestry, script and area."""
