"""The camera preset: two networks on crops of the moving regions, at the source's resolution."""
