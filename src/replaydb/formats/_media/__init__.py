"""Video and picture files, as datasets hold them."""
