"""A file for each kind of vision tower in an mmproj file. Its PROJECTORS table is by clip.projector_type."""
