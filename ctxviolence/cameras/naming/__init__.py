"""Inferring the camera and start time of each recording from its path.

This package searches no directory and opens no video.
"""

from ctxviolence.cameras.naming.listing import NamingResult, SourceFiles, name_recordings
from ctxviolence.cameras.naming.patterns import NamingOptions
from ctxviolence.cameras.naming.selection import (
    NamedRecording,
    Period,
    describe_recordings,
    sort_recordings,
)

__all__ = [
    "NamedRecording",
    "NamingOptions",
    "NamingResult",
    "Period",
    "SourceFiles",
    "describe_recordings",
    "name_recordings",
    "sort_recordings",
]
