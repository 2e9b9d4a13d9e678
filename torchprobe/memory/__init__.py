"""The side of memory watching that runs in the job: history, snapshots and out-of-memory errors."""
