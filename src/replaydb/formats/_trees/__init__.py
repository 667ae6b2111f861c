"""Files as lazy trees of arrays, whatever holds them."""
