"""Universal Dependencies treebanks, and parsing raw text into them."""
