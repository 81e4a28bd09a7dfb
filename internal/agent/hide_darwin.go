package agent

// hideFromJobs can do nothing on macOS, where a user sees the environments of all their processes.
func hideFromJobs() error { return nil }
