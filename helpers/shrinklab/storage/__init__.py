"""S3: the connection, the local MinIO that stands in for one, and models kept in a bucket."""
