"""A site: its cameras, model, archive and notification targets, and its configuration file."""

from ctxviolence.cameras.site.config import Camera, Site, Target
from ctxviolence.cameras.site.loading import load_site

__all__ = ["Camera", "Site", "Target", "load_site"]
