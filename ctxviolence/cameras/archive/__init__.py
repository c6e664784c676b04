"""The archive: incidents, their clips and their decisions, stored until a user deletes them."""
