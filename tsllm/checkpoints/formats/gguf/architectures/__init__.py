"""A file for each family. Its ARCHITECTURES table says which values of general.architecture it reads."""
