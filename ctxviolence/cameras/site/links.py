"""The links in alerts: building them, and finding the incident that one opens."""

from urllib.parse import urlsplit

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.site.config import Site

_MERGED_INCIDENT_QUERY = """
    WITH spans AS (
        SELECT incident, state, camera, epoch + start AS start, epoch + stop AS stop, (
            SELECT verdict FROM decisions WHERE incident = parts.incident ORDER BY id DESC LIMIT 1
        ) AS verdict
        FROM incidents CROSS JOIN parts ON incident = incidents.id
        CROSS JOIN footage ON footage = footage.id)
    SELECT merged.incident FROM spans AS segment JOIN spans AS merged USING (camera)
    WHERE segment.incident = ? AND segment.state = 'withdrawn' AND segment.verdict IS NULL
    AND (merged.state = 'alarm' OR merged.verdict IS NOT NULL)
    AND merged.start < segment.stop AND merged.stop > segment.start
    GROUP BY merged.incident
    ORDER BY sum(min(merged.stop, segment.stop) - max(merged.start, segment.start)) DESC LIMIT 1
"""


def format_incident_url(site: Site, incident_id: str) -> str | None:
    return site.review_url and f"{site.review_url.rstrip('/')}/#incident={incident_id}"


def get_review_hosts(site: Site | None) -> list[str]:
    """Return the host name in the site's `review_url`, if any, as a browser sends it."""
    host = urlsplit(site.review_url).hostname if site and site.review_url else None
    return [host.encode("idna").decode()] if host else []


def resolve_incident_id(archive: ArchiveDatabase, incident_id: str) -> str:
    """Return the incident into which a scan has merged `incident_id`, or else `incident_id`.

    A merge withdraws the later segments, so this is the listed incident that overlaps one most.
    """
    rows = archive.execute(_MERGED_INCIDENT_QUERY, incident_id)
    return str(rows[0][0]) if rows else incident_id
