"""Parts that know nothing of units."""
