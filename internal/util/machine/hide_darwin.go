package machine

// HideFromJobs can do nothing on macOS, where a user sees the environments of all their processes.
func HideFromJobs() error { return nil }
