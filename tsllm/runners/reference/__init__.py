"""Descriptions in plain torch: the slow twin that faster runners are tested against."""
