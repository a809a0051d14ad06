"""Models as files and in memory: the table of families, downloading, reading safetensors headers, and loading."""
