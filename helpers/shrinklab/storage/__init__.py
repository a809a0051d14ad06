"""Where results are kept: the workspace on disk, and folders in an S3 bucket. The upload stage is here too."""
