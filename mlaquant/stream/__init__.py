"""transformers' own layers, run one at a time from the files on disk, and the text they run on."""
