"""Helpers that call `name_recordings` on paths that need not exist."""

from pathlib import Path

from ctxviolence.cameras.naming import NamingOptions, name_recordings

MOUNT_POINT = Path("/mnt/disk").absolute()


def name_paths(
    *names,
    root="",
    mount_point=MOUNT_POINT,
    known_cameras=(),
    read_creation_time=lambda path: None,
    camera=None,
    duration=0,
    **options,
):
    naming = NamingOptions(**{"timezone": "Europe/Berlin"} | options)
    source = camera, mount_point / root, [mount_point / name for name in names]
    return name_recordings(
        [source],
        naming,
        known_cameras=known_cameras,
        read_creation_time=read_creation_time,
        read_duration=lambda path: duration,
    )


def name_in_input_order(*names, mount_point=MOUNT_POINT, **options):
    files = {
        file.path: file
        for file in name_paths(*names, mount_point=mount_point, **options).recordings
    }
    return [files[mount_point / name] for name in names]


def get_cameras(*names, **options):
    return [file.camera for file in name_in_input_order(*names, **options)]


def format_time(time):
    return time and time.isoformat(" ")


def get_camera_and_time(name, **options):
    (file,) = name_in_input_order(name, **options)
    return file.camera, format_time(file.start_time)
