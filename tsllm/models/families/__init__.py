"""A file for each family. Its FAMILIES table says which values of model_type it describes."""
