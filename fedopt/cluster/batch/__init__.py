"""Plans and runs batch queries over sites, with a schedule of their transfers."""
