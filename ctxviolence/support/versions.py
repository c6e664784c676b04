"""The version of each stage of the method."""

# Increment a stage's version when its output changes for the same settings. Only the stored results
# that depend on that stage are then recomputed. But trained models that used the stage stop
# loading, so where possible add a setting instead, with a value that reproduces the old output.
STAGE_VERSIONS = {"frames": 1, "tracking": 2, "mask": 1, "flow": 1, "backbone": 1}

# Increment this when the reader's output changes for some unusual or damaged files. Stored videos
# are then decoded again, and only those whose frames differ are embedded again.
READER_VERSION = 2
