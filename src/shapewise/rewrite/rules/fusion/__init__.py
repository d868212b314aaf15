"""Rules that put one standard operator in the place of its formula."""
