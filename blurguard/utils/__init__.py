"""General helpers: geometry, intervals, the file system, directories, threads and text."""
