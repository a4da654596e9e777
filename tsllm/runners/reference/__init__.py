"""Descriptions in plain torch: the slow reference that faster runners are tested against."""
