"""The web app in which people watch an archive's incidents and decide on them."""
